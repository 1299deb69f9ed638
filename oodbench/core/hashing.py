"""Seeds and identities that are the same on every machine."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any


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
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors", ".bin", ".pth"))
    return digest([(str(path.relative_to(folder)), _remembered(path, path.stat().st_ctime_ns)) for path in files])


@cache
def _remembered(path: Path, _version: int) -> str:
    return file_checksum(path)
