"""Image files to pixels, as a viewer would show them."""

import io
import logging
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from oodbench.core.errors import UserError
from oodbench.datasets.reading import depth
from oodbench.datasets.reading.metadata import plain_size, without_metadata

MAX_PIXELS = 120_000_000
_MIN_DECODED_SIDE = 512
_JPEG_END = b"\xff\xd9"
_MISSING_GREY = 128
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError)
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


def read_header(data: bytes, name: str) -> tuple[tuple[int, int], int]:
    """Width and height after EXIF rotation, and the brightest value. Only images of over 8 bits are decoded."""
    if (size := plain_size(data)) and 0 < size[0] * size[1] <= MAX_PIXELS:
        return size, 0
    return _tolerantly(_header, data, name)


def decode(data: bytes, name: str, image_size: int, bit_depth: int = depth.FULL_DEPTH) -> np.ndarray:
    """RGB pixels. A large JPEG comes back reduced, but to no less than twice the size in use."""
    pixels = partial(_pixels, min_side=max(_MIN_DECODED_SIDE, 2 * image_size), bit_depth=bit_depth)
    return _tolerantly(partial(_as_far_as_it_goes, pixels, name), data, name)


def resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """To a square, as torchvision's Resize does it."""
    if pixels.shape[:2] == (side, side):
        return pixels
    planes = [pixels] if pixels.shape[2] == 3 else list(pixels.transpose(2, 0, 1))
    resized = [Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR) for plane in planes]
    return np.dstack([np.asarray(plane) for plane in resized])


def _tolerantly[T](read: Callable[[bytes], T], data: bytes, name: str) -> T:
    try:
        try:
            return read(data)
        except _PILLOW_ERRORS:
            return read(without_metadata(data))
    except Image.UnidentifiedImageError:
        raise UserError(f"cannot read {name}: it is not an image") from None
    except _PILLOW_ERRORS as error:
        raise UserError(f"cannot read {name}: {error}") from None


def _as_far_as_it_goes(read: Callable[[bytes], np.ndarray], name: str, data: bytes) -> np.ndarray:
    try:
        return read(data)
    except OSError as error:
        if "truncated" not in str(error) or _open(data).format not in ("JPEG", "MPO"):
            raise
    # With an end marker libjpeg fills what is missing with grey. Pillow's own switch for
    # this is process-wide and reports nothing.
    pixels = read(data + _JPEG_END)
    if (pixels == _MISSING_GREY).all(axis=2).mean() > 0.5:
        raise OSError("the file is truncated, and over half of the picture is missing")
    if name not in truncated_files:
        truncated_files.add(name)
        log.info("Truncated JPEG %d, loaded as far as it goes: %s", len(truncated_files), name)
    return pixels


def _header(data: bytes) -> tuple[tuple[int, int], int]:
    image = _open(data)
    size = (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size
    return size, depth.brightest(image, data)


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def _orientation(image: Image.Image) -> Any:
    """Asking a PNG for EXIF data that its header lacks would decode it whole. Pillow turns TIFFs itself."""
    if "exif" not in image.info:
        return None
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except _PILLOW_ERRORS:  # Viewers show such a picture unturned.
        return None


def _pixels(data: bytes, min_side: int, bit_depth: int) -> np.ndarray:
    image = _open(data)
    image.draft(None, (min_side, min_side))
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    orientation = _orientation(image)
    image = depth.narrowed(image, data, bit_depth)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
