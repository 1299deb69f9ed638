"""Seeds and identities that are the same on every machine."""

import hashlib
import json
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
