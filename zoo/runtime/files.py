"""The cache folder, and writing a file so that a failure leaves whatever was there before."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from zoo.errors import DataError


def cache_folder() -> Path:
    return Path(os.environ.get("ZOO_CACHE") or platformdirs.user_cache_dir("pyro-zoo"))


def _folder_beside(path: Path) -> "tempfile.TemporaryDirectory[str]":
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise DataError(f"Cannot write {path}: it is {kind}. Name a file.")
    try:
        return tempfile.TemporaryDirectory(prefix=".zoo-", dir=path.resolve().parent)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a destination before the work that would be lost."""
    _folder_beside(Path(path)).cleanup()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it onto `path` if the block succeeds."""
    path = Path(path)
    with _folder_beside(path) as folder:
        scratch = Path(folder) / path.name
        try:
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cure = "Any earlier file is intact. Free some space or choose another path"
            raise OSError(error.errno, f"{error.strerror}. {cure}", str(path)) from error
        if path.exists():
            shutil.copymode(path, scratch)  # A private file stays private.
        scratch.replace(path.resolve())
