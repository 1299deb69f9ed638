"""Cutting metadata out of an image file. Pillow refuses large or damaged blocks that viewers skip."""

import zlib
from collections.abc import Iterator

_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_EXIF, _ADOBE, _COMMENT, _START_OF_SCAN = 0xE1, 0xEE, 0xFE, 0xDA


def without_metadata(data: bytes) -> bytes:
    """What affects the look stays: transparency, the colour transform and the EXIF data."""
    if data.startswith(_PNG_START):
        return _PNG_START + b"".join(_png_chunks(data))
    if data.startswith(_JPEG_START):
        return _JPEG_START + b"".join(_jpeg_segments(data))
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


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    """A segment is 0xFF, a kind, a length and a body. Kinds 0xE0 to 0xEF belong to applications."""
    start = len(_JPEG_START)
    while start + 4 <= len(data) and data[start] == 0xFF and (kind := data[start + 1]) != _START_OF_SCAN:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        segment, start = data[start:end], end
        is_metadata = 0xE0 <= kind <= 0xEF or kind == _COMMENT
        if not is_metadata or (kind, segment[4:8]) in ((_EXIF, b"Exif"), (_ADOBE, b"Adob")):
            yield segment
    yield data[start:]
