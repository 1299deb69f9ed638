"""The blocks of PNG and JPEG files, for what Pillow does too slowly or too strictly."""

import struct
import zlib
from collections.abc import Iterator

_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_EXIF, _ADOBE, _COMMENT, _START_OF_SCAN = 0xE1, 0xEE, 0xFE, 0xDA
_FRAMES = (0xC0, 0xC1, 0xC2)
"""Baseline, extended and progressive."""


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Width and height of an 8-bit file without EXIF data. Pillow's `open` would be most of the time to index it."""
    if data.startswith(_PNG_START) and data[12:16] == b"IHDR" and len(data) > 24:
        width, height, bits = struct.unpack_from(">IIB", data, 16)
        return (width, height) if bits <= 8 and b"eXIf" not in data and b"exif" not in data else None
    size = None
    for kind, start, end in _jpeg_segments(data) if data.startswith(_JPEG_START) else ():
        if kind == _EXIF:
            return None
        if kind in _FRAMES and start + 9 <= min(end, len(data)):
            size = struct.unpack_from(">HH", data, start + 5)[::-1]
        if kind == _START_OF_SCAN:
            return size
    return None


def without_metadata(data: bytes) -> bytes:
    """Pillow refuses large or damaged blocks that viewers skip. Transparency, EXIF and the colour transform stay."""
    if data.startswith(_PNG_START):
        return _PNG_START + b"".join(_png_chunks(data))
    if data.startswith(_JPEG_START):
        kept, end = [_JPEG_START], len(_JPEG_START)
        for kind, start, end in _jpeg_segments(data):
            is_metadata = 0xE0 <= kind <= 0xEF or kind == _COMMENT
            if not is_metadata or (kind, data[start + 4 : start + 8]) in ((_EXIF, b"Exif"), (_ADOBE, b"Adob")):
                kept.append(data[start:end])
        return b"".join([*kept, data[end:]])
    return data


def _png_chunks(data: bytes) -> Iterator[bytes]:
    """A chunk is a length, a kind, a body and a checksum. Kinds that begin with a capital are essential."""
    start = len(_PNG_START)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        chunk, start = data[start:end], end
        kind = chunk[4:8]
        intact_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind[:1].isupper() or kind == b"tRNS" or intact_exif:
            yield chunk


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The kind, start and end of each one up to the pixels. A segment is 0xFF, a kind, a length and a body."""
    start, kind = len(_JPEG_START), 0
    while kind != _START_OF_SCAN and start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] != 0xFF:
        kind, end = data[start + 1], start + 2 + (data[start + 2] << 8 | data[start + 3])
        yield kind, start, end
        start = end
