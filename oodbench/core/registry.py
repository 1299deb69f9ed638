"""Names for classes, so that sweep files can refer to them."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from oodbench.core.errors import Unknown, UserError, unknown

T = TypeVar("T")
Registered = TypeVar("Registered", bound=type)


class Registry(Generic[T]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._classes: dict[str, type[T]] = {}

    def register(self, cls: Registered) -> Registered:
        """Class decorator: make the class available under its own name."""
        if cls.__name__ in self._classes:
            raise UserError(f"the {self._kind} name {cls.__name__!r} is already taken")
        self._classes[cls.__name__] = cls
        return cls

    def __getitem__(self, name: str) -> type[T]:
        if name not in self._classes:
            raise self.unknown(name)
        return self._classes[name]

    def unknown(self, name: str) -> Unknown:
        decorator = f"@{self._kind.upper()}S.register"
        hint = f"A class of your own needs {decorator}, and its file named with --plugin (in Python, plugins=)."
        return unknown(self._kind, name, self._classes).hinted(hint)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._classes))
