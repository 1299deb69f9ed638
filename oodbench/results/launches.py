"""A folder's bookkeeping: the order of its launches, and the runs that they asked for.

It decides which recipe a label shows, and lets tables name what is missing. No figure depends on it.
"""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic_core import from_json, to_json

from oodbench.core import layout
from oodbench.core.errors import Unknown, UserError
from oodbench.core.files import write_text
from oodbench.results.recipes import Damaged, PosthocRow, Row
from oodbench.results.records import Slot, check_version


@dataclass
class Launches:
    rows: dict[str, Row] = field(default_factory=dict)
    """By key, the last launched last."""
    posthoc_rows: dict[str, PosthocRow] = field(default_factory=dict)
    """Likewise."""
    runs: dict[str, dict[str, Slot]] = field(default_factory=dict)
    """By row key, then by run id: what the row is expected to hold."""
    last: list[str] = field(default_factory=list)
    """The keys of the last launch's rows."""
    plugins: list[str] = field(default_factory=list)
    """The last launch's, by file name."""

    def save(self, root: Path) -> None:
        write_text(root / layout.LAUNCHES, to_json({"format_version": layout.FORMAT_VERSION, **vars(self)}).decode())

    @classmethod
    def load(cls, root: Path) -> Launches:
        path = root / layout.LAUNCHES
        if not path.exists():
            return cls()
        try:
            saved = from_json(path.read_bytes())
            check_version(saved, path)
            return cls(
                rows={key: Row.model_validate(row) for key, row in saved["rows"].items()},
                posthoc_rows={key: PosthocRow.model_validate(row) for key, row in saved["posthoc_rows"].items()},
                runs={key: {run: as_slot(*slot) for run, slot in runs.items()} for key, runs in saved["runs"].items()},
                last=saved["last"],
                plugins=saved["plugins"],
            )
        except ValueError, LookupError:
            raise Damaged(f"{path} is damaged; delete it and launch the sweep again") from None


def as_slot(train_envs: list[int], test_envs: list[int], trial_seed: int, hparams_seed: int, auxiliary: bool) -> Slot:
    return Slot(tuple(train_envs), tuple(test_envs), trial_seed, hparams_seed, auxiliary)


@contextmanager
def recalling_plugins(root: Path) -> Iterator[None]:
    """Names the last launch's files when a name is unknown. They are not imported: the folder may be a stranger's."""
    try:
        yield
    except Unknown as error:
        with suppress(UserError):
            is_pluggable = error.kind in ("algorithm", "dataset", "selection rule", "post-hoc method", "metric")
            if is_pluggable and (files := Launches.load(root).plugins):
                error.hinted(f"The last launch in {root} had --plugin {shlex.join(files)}")
        raise
