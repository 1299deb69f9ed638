"""Small copies of a dataset's pictures, for the page."""

import hashlib
import io
import os
from pathlib import Path

from PIL import Image

from oodbench.core.errors import UserError
from oodbench.datasets.reading.decoding import decode
from oodbench.datasets.reading.layouts import IMAGE_SUFFIXES
from oodbench.results.catalogue import Catalogue
from oodbench.results.predictions import Unavailable
from oodbench.results.protocol import Protocol

_MAX_FILE_BYTES = 2**28


class Thumbnails:
    """Hands out WebP files until they come to `max_bytes`."""

    def __init__(self, side: int, max_bytes: int) -> None:
        self._side, self._bytes_left = side, max_bytes
        self._made: dict[tuple[str, int, int], bytes] = {}

    def get(self, protocol: Protocol, catalogue: Catalogue, env: int, image: int) -> bytes:
        """Raises `Unavailable`, with a sentence for the reader."""
        if self._bytes_left <= 0:
            raise Unavailable("Pictures are left out here to keep the page small.")
        if (key := (protocol.data, env, image)) not in self._made:
            self._made[key] = self._shrunk(_verified_file(catalogue, env, image), protocol.bit_depth)
        self._bytes_left -= len(self._made[key])
        return self._made[key]

    def _shrunk(self, data: bytes, bit_depth: int) -> bytes:
        try:
            picture = Image.fromarray(decode(data, "a mistaken picture", self._side, bit_depth))
        except UserError:
            raise Unavailable("Some pictures cannot be decoded.") from None
        picture.thumbnail((self._side, self._side))
        picture.save(small := io.BytesIO(), "WEBP", quality=60, method=2)
        return small.getvalue()


def _verified_file(catalogue: Catalogue, env: int, image: int) -> bytes:
    """A results folder may be a stranger's, and files change, so a path alone does not show that it is the picture."""
    paths, checksums = catalogue.paths[env], catalogue.checksums and catalogue.checksums[env]
    if not paths:
        raise Unavailable("This dataset's images are not files, so only their positions are given.")
    if not checksums:
        raise Unavailable("The catalogue has no checksums by which to recognise the pictures.")
    path, data = Path(paths[image]), b""
    try:
        if path.suffix.lower() in IMAGE_SUFFIXES and os.stat(path).st_size <= _MAX_FILE_BYTES and path.is_file():
            data = path.read_bytes()
    except OSError, ValueError:
        raise Unavailable("Some pictures cannot be found, or read, where they were during training.") from None
    if int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True) != checksums[image]:
        raise Unavailable("Some files are not the pictures that were scored, and are not shown.")
    return data
