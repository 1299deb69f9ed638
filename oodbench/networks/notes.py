"""Small facts about a backbone that take seconds to find out, kept for the process and in the cache folder."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from oodbench.core.files import read_json, write_json

_known: dict[tuple[Path | None, str], Any] = {}


def noted(cache_dir: Path | None, key: str, find: Callable[[], Any]) -> Any:
    """What `find` returns, a JSON value. The key must cover all that it depends on."""
    if (cache_dir, key) not in _known:
        _known[cache_dir, key] = _from_file(cache_dir / "backbones" / f"{key}.json", find) if cache_dir else find()
    return _known[cache_dir, key]


def _from_file(path: Path, find: Callable[[], Any]) -> Any:
    with suppress(OSError, ValueError):
        return read_json(path)
    found = find()
    with suppress(OSError):  # The cache may be read-only.
        write_json(path, found)
    return found
