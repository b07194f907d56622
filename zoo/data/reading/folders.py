"""Image files, folders of them, and folders of class folders."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from zoo.errors import DataError, notify

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_SUBFILE_TYPE = 254  # The TIFF tag whose lowest bit marks a thumbnail of another page.


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Images (N, H, W) or (N, H, W, 3), and for each the name of the folder that held it."""

    images: np.ndarray
    labels: np.ndarray


def _natural(path: Path) -> list[str | int]:
    """A sort key that puts 2.png before 10.png."""
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]


def _pages(path: Path, alone: bool) -> list[Image.Image]:
    """Upright images: every page of a TIFF that is read `alone`, and otherwise the first."""
    try:
        # Given a name, Pillow maps the file into memory, which scrambles a rotated TIFF.
        with path.open("rb") as file, Image.open(file) as opened:
            pages = (
                ImageOps.exif_transpose(page)
                for at, page in enumerate(ImageSequence.Iterator(opened))
                if not (at and page.getexif().get(_SUBFILE_TYPE, 0) & 1)
            )
            if alone and opened.format == "TIFF":
                return list(pages)
            first = next(pages)
            # A camera's JPEG may carry a preview or a depth map as a second frame.
            if opened.format != "MPO" and next(pages, None):
                notify(f"Read only the first frame of {path}. Save each frame as its own file.")
            return [first]
    except (OSError, ValueError, TypeError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"Cannot read the image {path}: {reason}. Replace or remove it.") from error


def _pixels(image: Image.Image, size: tuple[int, int] | None) -> np.ndarray:
    if image.mode.startswith("I;16"):  # Pillow resizes these wrongly if they are big-endian.
        wide = Image.fromarray(np.asarray(image).astype(np.int32))
        return _pixels(wide, size).clip(0, 65535).astype(np.uint16)
    if not image.mode.startswith(("I", "F")):
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert(mode)
    return np.asarray(image.resize((size[1], size[0])) if size else image)


def read_images(path: Path, size: tuple[int, int] | None) -> np.ndarray | LabelledImages:
    """Stack the images at `path` in the natural order of their names."""
    root = path if path.is_dir() else path.parent
    found = [*path.glob("*"), *path.glob("*/**/*")] if path.is_dir() else [path]
    names = {file.relative_to(root) for file in found if file.suffix.lower() in SUFFIXES}
    if path.is_dir():
        names = {n for n in names if not any(p.startswith((".", "__MACOSX")) for p in n.parts)}
    files = sorted(names, key=lambda name: (_natural(name), name))
    if not files:
        raise DataError(f"The folder {path} holds no images ({', '.join(SUFFIXES)}).")
    loose = [name for name in files if len(name.parts) == 1]
    if 0 < len(loose) < len(files):
        raise DataError(f"{root / loose[0]} lies beside the class folders. Move it into one.")
    pages = [(n, _pixels(page, size)) for n in files for page in _pages(root / n, root != path)]
    images = [image for _, image in pages]
    for name, image in pages:
        if image.shape[:2] != images[0].shape[:2] or image.dtype != images[0].dtype:
            raise DataError(
                f"{root / name} is {image.shape[:2]} {image.dtype} but {files[0]} is "
                f"{images[0].shape[:2]} {images[0].dtype}. Images need one depth and one size: "
                "zoo.read(path, size=(height, width)) resizes them."
            )
    if any(image.ndim == 3 for image in images):
        images = [image if image.ndim == 3 else np.dstack([image] * 3) for image in images]
    if loose:
        return np.stack(images)
    return LabelledImages(np.stack(images), np.array([name.parts[0] for name in files]))
