"""What a sweep set out to produce, so that tables can say what is missing and leave out what was replaced."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from oodbench.core import layout
from oodbench.core.files import write_text
from oodbench.results.records import Damaged, Slot, check_version, parse_protocol


class Entry(NamedTuple):
    """One training run, or one DSI result."""

    slot: Slot
    hparams_seed: int | None = None
    auxiliary: bool = False
    split: str = ""
    search: str | None = None
    """Identifies the algorithm's code, fixed values, ranges and grid; or the DSI variant's settings."""
    variant: str | None = None
    target: int | None = None
    rules: tuple[str, ...] = ()

    @property
    def row(self) -> tuple[Any, ...]:
        return self.slot.protocol, self.slot.algorithm, self.split, self.variant

    @property
    def search_scope(self) -> tuple[Any, ...]:
        """Entries that share this must share their `search`. A DSI variant is the same for all algorithms."""
        return self.row if self.variant is None else (self.slot.protocol, self.split, self.variant)

    @property
    def places(self) -> set[tuple[Any, ...]]:
        """What it fills, whatever else it was tested on."""
        targets = self.slot.test_envs if self.target is None else [self.target]
        where = (self.row, self.slot.train_envs, self.slot.trial_seed, self.hparams_seed, self.auxiliary)
        return {(*where, target) for target in targets}


@dataclass
class Expected:
    entries: dict[str, Entry] = field(default_factory=dict)
    """By job key."""
    protocols: dict[str, dict[str, Any]] = field(default_factory=dict)
    superseded: list[str] = field(default_factory=list)
    """Jobs whose place a later launch filled differently."""
    selection: list[str] | None = None
    rule_settings: dict[str, Any] = field(default_factory=dict)

    def save(self, root: Path) -> None:
        write_text(root / layout.EXPECTED, to_json({"format_version": layout.FORMAT_VERSION, **vars(self)}).decode())

    @classmethod
    def load(cls, root: Path) -> "Expected":
        path = root / layout.EXPECTED
        if not path.exists():
            return cls()
        try:
            saved = from_json(path.read_bytes())
        except ValueError:
            raise Damaged(f"{path} is damaged; delete it and launch the sweep again") from None
        check_version(saved, path)
        entries = {
            key: Entry._make([as_slot(slot), *middle, tuple(rules)])
            for key, (slot, *middle, rules) in saved["entries"].items()
        }
        return cls(entries, saved["protocols"], saved["superseded"], saved["selection"], saved["rule_settings"])

    def inherit(self, earlier: "Expected", root: Path) -> list[Entry]:
        """Keep what earlier launches in the folder asked for, unless this one restates it.

        Returns the finished results that thereby leave the tables.
        """
        places = {place for entry in self.entries.values() for place in entry.places}
        rows = {entry.row for entry in self.entries.values()}
        searches = {entry.search_scope: entry.search for entry in self.entries.values()}
        leftovers = {key: entry for key, entry in earlier.entries.items() if key not in self.entries}
        finished = {key for key in leftovers if (root / key / layout.DONE).exists()}
        # A protocol that was given up before any result should not haunt the tables.
        protocols = {*self.protocols, *(leftovers[key].slot.protocol for key in finished)}
        superseded = set(earlier.superseded)
        for key, entry in leftovers.items():
            if entry.places <= places or searches.get(entry.search_scope, entry.search) != entry.search:
                superseded.add(key)
            elif key in finished or (entry.row not in rows and entry.slot.protocol in protocols):
                self.entries[key] = entry
                self.protocols[entry.slot.protocol] = earlier.protocols[entry.slot.protocol]
        self.superseded = sorted(superseded - set(self.entries))
        return [leftovers[key] for key in finished & superseded]


def as_slot(values: list[Any]) -> Slot:
    protocol, algorithm, train_envs, test_envs, trial_seed = values
    return Slot(protocol, algorithm, tuple(train_envs), tuple(test_envs), trial_seed)


def slot_of(spec: dict[str, Any]) -> Slot:
    """The slot of a train or dsi job."""
    key, _ = parse_protocol(spec["protocol"])
    return as_slot([key, *(spec[name] for name in Slot._fields[1:])])
