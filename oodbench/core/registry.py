"""Names for classes and functions, so that sweep files can refer to them."""

import importlib
import pkgutil
from collections.abc import Iterable, Iterator

from oodbench.core.errors import Unknown, UserError, unknown


class Names[T]:
    def __init__(self, kind: str, decorator: str) -> None:
        self._kind, self._decorator = kind, decorator
        self._entries: dict[str, T] = {}

    def add(self, name: str, entry: T) -> None:
        if name in self._entries:
            raise UserError(f"the {self._kind} name {name!r} is already taken")
        self._entries[name] = entry

    def __getitem__(self, name: str) -> T:
        if name not in self._entries:
            raise self.unknown(name)
        return self._entries[name]

    def unknown(self, name: str) -> Unknown:
        hint = f"One of your own needs {self._decorator}, and its file named with --plugin (in Python, plugins=)."
        return unknown(self._kind, name, self._entries).hinted(hint)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))


class Registry[T](Names[type[T]]):
    def __init__(self, kind: str) -> None:
        super().__init__(kind, f"@{kind.split()[-1].upper()}S.register")

    def register[Registered: type](self, cls: Registered) -> Registered:
        """Class decorator: make the class available under its own name, or under its `registry_name`."""
        self.add(vars(cls).get("registry_name", cls.__name__), cls)
        return cls


def import_all(package: str, path: Iterable[str]) -> None:
    """Import every module of a package, so that a new file registers itself."""
    for module in pkgutil.iter_modules(path):
        importlib.import_module(f"{package}.{module.name}")
