"""Images of more than 8 bits a sample. Cameras fill 10 to 14 bits of a 16-bit file, which does not say how many."""

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

FULL_DEPTH = 16
STATED = -1
"""In place of a brightest value, for a TIFF that says it has 12 bits."""
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def brightest(image: Image.Image, data: bytes) -> int:
    """The largest sample of an image whose depth is unknown, else 0 or STATED."""
    if not is_wide(image):
        return 0
    if stated := _stated_depth(image):
        return 0 if stated == FULL_DEPTH else STATED
    return int(_samples(image, data).max())


def depth_for(brightest_value: int) -> int:
    """The fewest of 8, 10, 12, 14 and 16 bits that hold it."""
    bits = brightest_value.bit_length()
    return max(8, bits + bits % 2)


def is_wide(image: Image.Image) -> bool:
    return image.mode.startswith("I") or _other_byte(image) is not None


def narrowed(image: Image.Image, data: bytes, bit_depth: int) -> Image.Image:
    """An image that is not loaded yet, with 8 bits a sample."""
    if not is_wide(image) or (bit_depth == FULL_DEPTH and not image.mode.startswith("I")):
        return image
    step = (2 ** (_stated_depth(image) or bit_depth) - 1) / 255
    narrow = Image.fromarray((_samples(image, data) / step).round().clip(0, 255).astype(np.uint8))
    if image.mode == "RGBA":
        narrow.putalpha(image.getchannel("A"))
    return narrow


def _stated_depth(image: Any) -> int | None:
    if image.format == "PPM" and image.tile[0][0] != "raw":
        return FULL_DEPTH  # Pillow stretches a PGM from the maximum that it states.
    return 12 if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,) else None


def _other_byte(image: Any) -> str | None:
    """Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    arguments = image.tile[0][3] if image.tile and image.format in ("PNG", "TIFF") else ""
    if not (found := _WIDE_COLOUR.fullmatch(arguments if isinstance(arguments, str) else arguments[0])):
        return None
    is_little = found[2] == "L" or (found[2] == "N" and sys.byteorder == "little")
    return found[1] + ("B" if is_little else "L")


def _samples(image: Image.Image, data: bytes) -> np.ndarray:
    if raw_mode := _other_byte(image):
        low: Any = Image.open(io.BytesIO(data))
        low.tile = [_with_raw_mode(tile, raw_mode) for tile in low.tile]
        return (np.asarray(image).astype(np.uint16) << 8 | np.asarray(low))[..., :3]
    samples = np.asarray(image)
    if samples.min() < 0 or samples.max() >= 2**FULL_DEPTH:
        raise ValueError(f"its values run from {samples.min()} to {samples.max()}; save it with 8 or 16 unsigned bits")
    return samples


def _with_raw_mode(tile: Any, raw_mode: str) -> Any:
    arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
    return ImageFile._Tile(tile[0], tile[1], tile[2], arguments)
