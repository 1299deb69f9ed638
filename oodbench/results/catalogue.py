"""The names of a dataset's classes and images, kept once in a results folder so that reports need no dataset."""

import gzip
import json
import zlib
from pathlib import Path
from typing import NamedTuple

from oodbench.core import layout
from oodbench.core.files import whole
from oodbench.datasets.base import Contents
from oodbench.results.predictions import Unavailable


class Catalogue(NamedTuple):
    classes: list[str]
    groups: list[str]
    domains: list[str]
    paths: list[list[str] | None]
    """By domain. None where its images are not files."""
    checksums: list[list[int] | None] | None = None
    """Likewise, of the files' contents, so that a report shows no picture that has changed since."""

    def path(self, env: int, index: int) -> str:
        """An image's file, or else its domain and position."""
        paths = self.paths[env]
        return paths[index] if paths else f"{self.domains[env]}#{index}"


def _path(root: Path, fingerprint: str) -> Path:
    return root / layout.SWEEP / f"catalogue-{fingerprint}.json.gz"


def write_catalogue(root: Path, contents: Contents) -> None:
    """Does nothing if the sweep's folder has it."""
    if (path := _path(root, contents.fingerprint)).exists():
        return
    paths = [None if domain.paths is None else list(map(str, domain.paths)) for domain in contents.domains]
    checksums = [None if domain.checksums is None else domain.checksums.tolist() for domain in contents.domains]
    names = [domain.name for domain in contents.domains]
    catalogue = Catalogue(list(contents.classes), list(contents.groups), names, paths, checksums)
    with whole(path) as scratch:
        scratch.write_bytes(gzip.compress(json.dumps(catalogue._asdict()).encode(), compresslevel=6, mtime=0))


def read_catalogue(root: Path, fingerprint: str) -> Catalogue:
    """`fingerprint` is a protocol's `data`."""
    path = _path(root, fingerprint)
    try:
        return Catalogue(**json.loads(gzip.decompress(path.read_bytes())))
    except OSError, EOFError, ValueError, TypeError, zlib.error:
        raise Unavailable(f"{path}, which names the classes and images, is missing or damaged") from None
