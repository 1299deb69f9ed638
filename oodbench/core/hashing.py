"""Seeds and identities that are the same on every machine."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from oodbench.core.errors import UserError

_FOR_PEOPLE = re.compile(
    r"(readme|licen[cs]e|notice|copying)([\w-]*\.(txt|rst|pdf))?|.*\.(md|png|jpe?g|gif|webp|svg)", re.I
)
_CLOCK_TICK_SECONDS = 2
"""A file that changed so recently may change again and keep its timestamps."""


def seed_hash(*parts: object) -> int:
    """DomainBed's seed for a tuple of plain Python values."""
    return int(hashlib.md5(str(parts).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def digest(*parts: Any) -> str:
    """A 20-digit identity for JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_checksum(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def model_checksum(folder: Path) -> str:
    """A saved model counts by its contents, so that it can move but not change unnoticed."""
    return files_checksum({path.relative_to(folder).as_posix(): path for path in _model_files(folder, ())})


def files_checksum(files: Mapping[str, Path]) -> str:
    """The identity of some files' bytes, each under the name given."""
    try:
        return digest([(name, _current_checksum(files[name])) for name in sorted(files, key=PurePosixPath)])
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def _model_files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    if folder.resolve() in above:  # A link back to a folder that holds it.
        return
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _model_files(path, (*above, folder.resolve()))
        elif path.is_file() and not _FOR_PEOPLE.fullmatch(path.name):
            yield path


def _current_checksum(path: Path) -> str:
    status = path.stat()
    if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
        return file_checksum(path)
    return _remembered(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _remembered(path: Path, _version: tuple[int, ...]) -> str:
    return file_checksum(path)
