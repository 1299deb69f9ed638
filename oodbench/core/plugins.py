"""Users' algorithms and datasets, from their own files or from installed packages."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.core.sources import Module, is_built_in, locate, source_text, with_imports

ENTRY_POINT_GROUP = "oodbench.plugins"
_FILE_PREFIX = "oodbench_plugin_"
_imports: dict[Module, list[Module]] = {}
"""The user's modules behind each loaded plug-in file."""


def load_plugins(paths: Iterable[str | Path]) -> None:
    """Each is run once in a process. One whose code has changed since is refused."""
    importlib.invalidate_caches()
    _load_entry_points()
    for path in paths:
        _load_file(Path(path).expanduser().resolve())


def code_version(cls: type | Callable[..., Any]) -> str | None:
    """The identity of a plug-in's class or function, so that editing it reruns its jobs. None for built-in ones.

    It covers the file, the files of the base classes, and the user's own modules that these import.
    """
    if isinstance(cls, partial):  # It would pass for part of the standard library.
        raise UserError("a functools.partial has no source to identify it by; write a function that makes the call")
    own = _module_of(cls)
    if own is None:
        return None
    texts = _sources(own)
    for base in getattr(cls, "__mro__", ())[1:]:
        module = _module_of(base)
        extends_ours = any(parent.__module__.startswith("oodbench.") for parent in base.__mro__)
        if module and module not in texts and (extends_ours or not module.is_installed):
            texts |= _sources(module)
    if getattr(sys.modules[own.name], getattr(cls, "__name__", ""), None) is not cls:
        # A function made it, with arguments that may come from any plug-in that imports that function.
        for plugin, imported in _imports.items():
            if own in imported:
                texts |= _sources(plugin)
    others = {(_label(module), text) for module, text in texts.items() if not own.is_at(module.file)}
    return digest(texts[own], *sorted(others))


def file_version(cls: type | Callable[..., Any]) -> str | None:
    """The identity of the file alone, which is what format 1 recorded. None for built-in classes."""
    own = _module_of(cls)
    return digest(source_text(own)) if own else None


@cache
def _entry_points() -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)


@cache
def _installed_plugins() -> set[str]:
    """The top-level modules of the distributions that declare an entry point."""
    files = [file for entry in _entry_points() if entry.dist for file in entry.dist.files or ()]
    names = [file.parts[0] for file in files if file.suffix == ".py"] + [entry.module for entry in _entry_points()]
    return {name.partition(".")[0] for name in names}


@cache
def _load_entry_points() -> None:
    for entry_point in _entry_points():
        for module in locate(entry_point.module, None, _installed_plugins()):
            _sources(module)
        entry_point.load()


def _load_file(path: Path) -> None:
    if not path.exists():
        raise UserError(f"plug-in {path} does not exist")
    if path.suffix != ".py" or not path.is_file():
        raise UserError(f"plug-in {path} is not a Python file")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that a neighbour cannot hide an installed package.
    plugin = Module(_name_for(path), path)
    # A file that is both named as a plug-in and imported by one must run once, or its classes would register twice.
    if (imported := sys.modules.get(path.stem)) and Module.of(path.stem, imported).is_at(path):
        source_text(Module.of(path.stem, imported))
        sys.modules.setdefault(plugin.name, imported)
    for module in _sources(plugin):
        if module.file and (loaded := sys.modules.get(_name_for(module.file.resolve()))):
            sys.modules.setdefault(module.name, loaded)
    if plugin.name not in sys.modules:
        importlib.import_module(plugin.name)
        # Read again, because it may have extended sys.path and so have found more modules.
        _imports[plugin] = list(_sources(plugin))


def _name_for(path: Path) -> str:
    return f"{_FILE_PREFIX}{digest(str(path))}"


def _label(module: Module) -> str:
    """A module's name, free of any path."""
    return module.file.stem if module.file and module.name.startswith(_FILE_PREFIX) else module.name


def _sources(module: Module) -> dict[Module, str]:
    beside = module.file.parent if module.file and module.name.startswith(_FILE_PREFIX) else None
    return with_imports(module, beside, {module.name.partition(".")[0], *_installed_plugins()})


def _module_of(cls: type | Callable[..., Any]) -> Module | None:
    name = cls.__module__
    if is_built_in(name):
        return None
    module = Module.of(name, sys.modules[name]) if name in sys.modules else None
    if module is None or module.file is None:
        raise UserError(f"{cls.__name__} is not defined in a file; put it in one, and name that as a plug-in")
    return module
