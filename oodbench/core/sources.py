"""The user's own modules: which ones some code imports, and running them from the very text that was checksummed.

Imports are found by reading the code, so that those inside functions count before they have run.
"""

import ast
import importlib.util
import io
import marshal
import pkgutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import psutil

from oodbench.core.errors import UserError

_PYC_HEADER_BYTES = 16


@dataclass(frozen=True)
class Module:
    name: str
    file: Path | None
    """None for a package without an __init__.py."""
    folders: tuple[Path, ...] = ()
    """Where a package's submodules are."""

    @classmethod
    def of(cls, name: str, module: ModuleType) -> Module:
        file = vars(module).get("__file__")
        return cls(name, Path(file).absolute() if file else None, tuple(map(Path, vars(module).get("__path__", ()))))

    @property
    def is_installed(self) -> bool:
        places = [self.file] if self.file else self.folders
        return all({"site-packages", "dist-packages"} & set(place.parts) for place in places)

    def is_at(self, file: Path | None) -> bool:
        return bool(self.file and file and self.file.resolve() == file.resolve())


_read: dict[str, tuple[Module, bytes]] = {}
"""By name, the source that each module runs in this process, or will run when it is imported."""


class _Importer(SourceFileLoader):
    """Python would trust a .pyc file after an edit that kept the source's size and second."""

    @classmethod
    def find_spec(cls, name: str, _path: object = None, _target: object = None) -> ModuleSpec | None:
        file = _read[name][0].file if name in _read else None
        if file is None or file.suffix != ".py" or not file.exists():
            return None
        if name in sys.modules:  # importlib.reload() asks for today's text.
            _read[name] = (_read[name][0], file.read_bytes())
        return importlib.util.spec_from_file_location(name, file, loader=cls(name, str(file)))

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(_read[fullname][1], self.path)


def is_built_in(name: str) -> bool:
    """Part of oodbench or of the standard library."""
    return (top := name.partition(".")[0]) == "oodbench" or top in sys.stdlib_module_names


def source_text(module: Module) -> str:
    """The code that the module runs in this process. It is refused if the file no longer says the same."""
    assert module.file
    try:
        source = module.file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {module.file}: {error.strerror}") from None
    known, running = _read.get(module.name), sys.modules.get(module.name)
    if running is not None:
        same = known and known[0].is_at(module.file)
        if _text(known[1]) != _text(source) if known and same else _runs_other_code(running, module.file, source):
            raise UserError(
                f"{module.file} has changed since Python imported it; start Python again to use the new code"
            )
    _read[module.name] = (module, source)
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)
    return _text(source)


def with_imports(root: Module, beside: Path | None, packages: Collection[str]) -> dict[Module, str]:
    """The text of `root` and of the user's modules that it imports, directly or not.

    Those in the folder `beside` come before the user's others. Of the installed packages, only `packages` count.
    """
    texts: dict[Module, str] = {}
    seen, waiting = {root.name}, [root]
    while waiting:
        module = waiting.pop()
        if module.file is None:
            continue
        texts[module] = source_text(module)
        package = module.name if module.folders else module.name.rpartition(".")[0]
        for name in _imported_names(_read[module.name][1], package):
            for found in locate(name, beside, packages):
                if found.name not in seen and not root.is_at(found.file):
                    seen.add(found.name)
                    waiting.append(found)
    return texts


def locate(name: str, beside: Path | None, packages: Collection[str]) -> Iterator[Module]:
    """The user's modules that importing a dotted name runs, outermost first. Nothing is imported."""
    top, *parts = name.split(".")
    module = None if is_built_in(top) else _top_level(top, beside)
    if module is None or (module.is_installed and top not in packages):
        return
    yield module
    for part in parts:
        names = [info.name for info in pkgutil.iter_modules(map(str, module.folders))] if part == "*" else [part]
        children = [child for tail in names if (child := _in_folders(f"{module.name}.{tail}", module.folders))]
        if not children:
            return
        yield from children
        module = children[0]


def _top_level(name: str, beside: Path | None) -> Module | None:
    usual = None
    if imported := sys.modules.get(name):
        usual = Module.of(name, imported)
    elif spec := importlib.util.find_spec(name):
        file = Path(spec.origin) if spec.origin and spec.has_location else None
        usual = Module(name, file, tuple(map(Path, spec.submodule_search_locations or ())))
    near = _in_folders(name, [beside]) if beside else None
    if near is None or (usual and (usual.is_installed or near.file is None or usual.is_at(near.file))):
        return usual
    if usual and (imported or (name in _read and usual.is_at(_read[name][0].file))):
        other = usual.file or usual.folders[0]
        raise UserError(f"{near.file} and {other} are both imported as {name}; rename one, or start Python again")
    return near


def _in_folders(name: str, folders: Sequence[Path]) -> Module | None:
    places = [folder / name.rpartition(".")[2] for folder in folders]
    for place in places:
        if (place / "__init__.py").is_file():
            return Module(name, place / "__init__.py", (place,))
        for suffix in (*EXTENSION_SUFFIXES, ".py"):
            # Listing the folder tells the class `Loss` from the module `loss` where file names ignore case.
            if (file := Path(f"{place}{suffix}")).is_file() and file.name in {p.name for p in place.parent.iterdir()}:
                return Module(name, file)
    portions = tuple(place for place in places if place.is_dir())
    return Module(name, None, portions) if portions else None


@cache
def _imported_names(source: bytes, package: str) -> list[str]:
    """`from a import b` gives `a.b`, whether or not b is a module."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:  # A compiled extension, or a mistake that importing it will report.
        return []
    names = []
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                start = "." * node.level + (f"{node.module}." if node.module else "")
                names += [start + alias.name for alias in node.names]
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.append(name)
    absolute = []
    for name in names:
        with suppress(ImportError):
            absolute.append(importlib.util.resolve_name(name, package))
    return absolute


def _text(source: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(source), "utf-8", "surrogateescape").read()


def _runs_other_code(module: ModuleType, file: Path, source: bytes) -> bool:
    """For a module that was imported before its file was first read here. Its .pyc file and functions tell."""
    spec = vars(module).get("__spec__")
    if spec is None or type(loader := spec.loader) is not SourceFileLoader:
        return False
    try:
        code = loader.source_to_code(source, loader.path)
    except SyntaxError:
        return True
    with suppress(OSError, EOFError, ValueError):
        compiled = Path(spec.cached or "")
        if marshal.loads(compiled.read_bytes()[_PYC_HEADER_BYTES:]) != code:
            edited_since_start = file.stat().st_ctime > psutil.Process().create_time()
            if edited_since_start or loader.get_code(loader.name) != code:
                with suppress(OSError):
                    compiled.unlink()  # Or the next process would run it too.
                _read[module.__name__] = (Module.of(module.__name__, module), b"\0")  # The refusal must last.
                return True
    values = list(vars(module).values())
    values += [member for value in values if type(value) is type for member in vars(value).values()]
    running = {value.__code__ for value in values if type(value) is FunctionType}
    return not {function for function in running if function.co_filename == loader.path} <= set(_nested(code))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
