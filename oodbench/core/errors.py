"""Errors that the user can fix, and how they are worded."""

import difflib
from collections.abc import Iterable

_MIN_SIMILARITY = 0.7
_MIN_PREFIX = 3
_MAX_LISTED = 100


class UserError(Exception):
    """Bad input. Commands print the message as one line, without a traceback."""


class Unknown(UserError):
    """A name that is not among the valid ones. A caller that knows why may add a hint."""

    kind = name = ""

    def hinted(self, hint: str) -> Unknown:
        message = str(self)
        self.args = (f"{message}{'' if message.endswith(('?', '.')) else '.'} {hint}",)
        return self


def unknown(kind: str, name: object, valid: Iterable[str]) -> Unknown:
    error = Unknown(f"unknown {kind} {name!r}; {_advice(str(name).casefold(), sorted(valid))}")
    error.kind, error.name = kind, str(name)
    return error


def _advice(typed: str, names: list[str]) -> str:
    by_folded = {name.casefold(): name for name in names}
    near = difflib.get_close_matches(typed, by_folded, n=1, cutoff=_MIN_SIMILARITY)
    near += [name for name in by_folded if len(typed) >= _MIN_PREFIX and name.startswith(typed)]
    if near:
        return f"did you mean {by_folded[near[0]]!r}?"
    if len(names) > _MAX_LISTED:
        return f"it is like none of the {len(names):,} known"
    return f"choose from: {', '.join(names) or '(none)'}"
