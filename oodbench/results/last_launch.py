"""What the last launch in a folder used, as its saved plan tells."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from oodbench.core import layout
from oodbench.core.errors import Unknown, UserError
from oodbench.results.records import parse_protocol


def read_plan(root: Path) -> dict[str, Any]:
    if not (root / layout.PLAN).exists():
        raise UserError(f"no sweep has been launched in {root}")
    try:
        return from_json((root / layout.PLAN).read_bytes())
    except ValueError:
        raise UserError(f"{root / layout.PLAN} is damaged; launching again rewrites it") from None


def last_protocols(root: Path) -> set[str]:
    """Their keys. A folder that no launch made has none."""
    jobs = read_plan(root)["jobs"] if (root / layout.PLAN).exists() else []
    return {parse_protocol(job["spec"]["protocol"])[0] for job in jobs if job["stage"] == "train"}


@contextmanager
def recalling_plugins(root: Path) -> Iterator[None]:
    """Names the launch's files when a class is unknown. They are not imported: the folder may be a stranger's."""
    try:
        yield
    except Unknown as error:
        with suppress(UserError):
            if error.kind in ("algorithm", "dataset") and (files := read_plan(root)["runtime"]["plugins"]):
                error.hinted(f"The last launch in {root} had --plugin {shlex.join(files)}")
        raise
