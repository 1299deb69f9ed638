"""Errors that the user can fix, and how they are worded."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input. Commands print the message as one line, without a traceback."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UserError:
    names = sorted(valid)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return UserError(f"unknown {kind} {name!r}; did you mean {by_folded[nearest[0]]!r}?")
    return UserError(f"unknown {kind} {name!r}; choose from: {', '.join(names) or '(none)'}")
