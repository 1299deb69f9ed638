"""Image files to pixels, as a viewer would show them."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from oodbench.core.errors import UserError

MAX_PIXELS = 120_000_000
_MIN_DECODED_SIDE = 512
_JPEG_END = b"\xff\xd9"
_MISSING_GREY = 128
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. Pillow's `exif_transpose` also rewrites the other tags, and fails on damaged ones."""

log = logging.getLogger(__name__)
truncated_files: set[str] = set()
"""The truncated JPEGs that this process has met."""

# MAX_PIXELS is the limit here, and damaged EXIF data does not affect the pixels.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")


def upright_size(data: bytes, name: str) -> tuple[int, int]:
    """Width and height from the header, after EXIF rotation."""
    with _named_errors(name):
        image = _open(data)
        turned = _orientation(image) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def decode(data: bytes, name: str, image_size: int) -> np.ndarray:
    """RGB pixels. A large JPEG comes back reduced, but to no less than twice the size in use."""
    min_side = max(_MIN_DECODED_SIDE, 2 * image_size)
    with _named_errors(name):
        try:
            return _pixels(data, min_side)
        except OSError as error:
            if "truncated" not in str(error) or _open(data).format not in ("JPEG", "MPO"):
                raise
        # With an end marker libjpeg fills what is missing with grey. Pillow's own switch for
        # this is process-wide and reports nothing.
        pixels = _pixels(data + _JPEG_END, min_side)
        if (pixels == _MISSING_GREY).all(axis=2).mean() > 0.5:
            raise OSError("the file is truncated, and over half of the picture is missing")
        if name not in truncated_files:
            truncated_files.add(name)
            log.info("Truncated JPEG %d, loaded as far as it goes: %s", len(truncated_files), name)
        return pixels


def resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """To a square, as torchvision's Resize does it."""
    if pixels.shape[:2] == (side, side):
        return pixels
    planes = [pixels] if pixels.shape[2] == 3 else list(pixels.transpose(2, 0, 1))
    resized = [Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in resized])


@contextmanager
def _named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise UserError(f"cannot read {name}: it is not an image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read {name}: {error}") from None


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> Any:
    """Asking a PNG for EXIF data that its header lacks would decode it whole. Pillow turns TIFFs itself."""
    return image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None


def _pixels(data: bytes, min_side: int) -> np.ndarray:
    image = _open(data)
    image.draft(None, (min_side, min_side))
    if (orientation := _orientation(image)) in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
