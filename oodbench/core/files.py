"""Writing files whole: a reader sees the old content or the new, whenever the writer dies."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, a file or a folder, if the block succeeds.

    A path has one writer at a time, so the scratch name is fixed and a retry reclaims what a
    killed writer left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.part")
    remove(scratch)
    try:
        yield scratch
        for written in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if scratch.is_dir():
            remove(path)
        scratch.replace(path)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def safe_name(text: str) -> str:
    """A user's name as one component of a path."""
    return re.sub(r"[^\w+-]+", "_", text)


def write_text(path: Path, text: str) -> None:
    with whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
