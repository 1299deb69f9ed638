"""Users' algorithms and datasets, from their own files or from installed packages."""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest

ENTRY_POINT_GROUP = "oodbench.core.plugins"


def load_plugins(paths: Iterable[str | Path]) -> None:
    _load_entry_points()
    for path in paths:
        _load_file(Path(path).expanduser().resolve())


@cache
def _load_entry_points() -> None:
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


@cache
def _load_file(path: Path) -> None:
    if not path.exists():
        raise UserError(f"plug-in {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"oodbench_plugin_{digest(str(path))}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UserError(f"plug-in {path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _source_identity(spec.name)  # Taken now, so that it stays true of the code that this process runs.
    spec.loader.exec_module(module)


def code_version(cls: type) -> str | None:
    """A plug-in's source identity, so that editing it reruns its jobs. None for built-in classes."""
    return None if cls.__module__.startswith("oodbench.") else _source_identity(cls.__module__)


@cache
def _source_identity(module: str) -> str:
    return digest(Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8"))
