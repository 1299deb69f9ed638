"""The `done` file: the only evidence that a job has finished."""

import json
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from oodbench.core import layout
from oodbench.core.files import write_json

Ending = Literal["done", "diverged", "pruned", "partial"]
"""`partial` means that some input had failed, so the job is redone at the next launch."""


class Marker(NamedTuple):
    state: Ending
    sizes: dict[str, int]
    """Of the records that it vouches for."""
    stamp: str = ""
    """New each time the job is done, so that what was made from an earlier attempt can be told."""
    inputs: Mapping[str, str] = {}
    """The stamps that the job's inputs had, by their keys."""
    request: str = ""
    """What was asked of the job beyond its id, such as the checkpoints to keep."""

    def was_made_from(self, stamps: Mapping[str, str]) -> bool:
        return all(self.inputs.get(key, "") == stamp for key, stamp in stamps.items())


def mark_done(
    folder: Path, records: Iterable[str], inputs: Mapping[str, str], *, partial: bool, stamped: bool, request: str
) -> None:
    sizes = {name: (folder / name).stat().st_size for name in records if (folder / name).exists()}
    state: Ending = "diverged" if (folder / layout.DIVERGED).exists() else "partial" if partial else "done"
    state = "pruned" if (folder / layout.PRUNED).exists() else state
    stamps = {key: stamp for key, stamp in inputs.items() if stamp}
    write_json(folder / layout.DONE, Marker(state, sizes, secrets.token_hex(8) * stamped, stamps, request)._asdict())


def read_marker(folder: str | Path) -> Marker | None:
    """None unless the marker is there and its records are whole."""
    try:
        with open(os.path.join(folder, layout.DONE), "rb") as file:
            marker = Marker(**json.loads(file.read()))
        whole = all(os.path.getsize(os.path.join(folder, name)) == size for name, size in marker.sizes.items())
    except FileNotFoundError, ValueError:
        return None
    return marker if whole else None


def stamp_of(folder: str | Path) -> str:
    marker = read_marker(folder)
    return marker.stamp if marker else ""
