"""Writing a file so that a failure leaves whatever was there before."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zoo.errors import DataError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it onto `path` if the block succeeds.

    An unwritable destination is reported on entry, so wrap the work and not only the write.
    """
    path = Path(path)
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a regular file"
        raise DataError(f"Cannot write {path}: it is {kind}. Name a file.")
    target = path.resolve()
    try:
        folder = tempfile.TemporaryDirectory(prefix=".zoo-", dir=target.parent)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    with folder:
        scratch = Path(folder.name) / path.name
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
