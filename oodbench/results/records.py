"""A training run's records, read and typed."""

import os
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.results import domainbed
from oodbench.results.markers import stamp_of
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Damaged, Row

Part = Literal["in", "out"]
"""Of a domain: the larger split, or the held-out one."""
_HEADER_KEYS = ("args", "hparams", "protocol", "environment", "row")


class Slot(NamedTuple):
    """Which of its recipe's runs a run is."""

    train_envs: tuple[int, ...]
    test_envs: tuple[int, ...]
    trial_seed: int
    hparams_seed: int
    auxiliary: bool = False
    """Trained only so that the leave-one-out rule can score another run."""

    @property
    def n_training(self) -> int:
        """Of the table that it belongs in. An auxiliary run holds one of those domains out."""
        return len(self.train_envs) + self.auxiliary


class Checkpoint(NamedTuple):
    step: int
    values: dict[str, Any]
    """The line of results.jsonl, without what is the same on every line."""

    def accuracy(self, env: int, part: Part) -> float:
        return float(self.values[f"env{env}_{part}_acc"])


@dataclass(frozen=True, eq=False)
class Run:
    id: str
    folder: Path
    format_version: int
    """0 for DomainBed's."""
    rows: list[Row]
    """Empty if its format stores none."""
    algorithm: str
    slot: Slot
    protocol: Protocol
    hparams: dict[str, Any]
    precision: str
    diverged: bool
    finished: bool
    checkpoints: list[Checkpoint]
    stated_hparams: str = ""
    """Of a DomainBed run."""

    @cached_property
    def stamp(self) -> str:
        """Tells this training from another under the same id."""
        return stamp_of(self.folder)

    @cached_property
    def hparams_text(self) -> str:
        return str(sorted(self.hparams.items()))


def read_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The runs in a folder, which may itself be one, and notes on those that cannot be read."""
    runs, notes, known_rows = [], [], dict[str, Row]()
    for folder in [root, *(root / name for name in sorted(os.listdir(root)))]:
        if not os.path.isfile(os.path.join(folder, layout.RESULTS)):
            continue
        try:
            runs.append(read_run(folder, known_rows))
        except Damaged as error:
            diverged = (folder / layout.DIVERGED).exists()
            notes.append(
                f"Left out {folder.name}, which diverged before any checkpoint." if diverged else f"Left out: {error}"
            )
    return runs, notes


def read_run(folder: Path, known_rows: dict[str, Row] | None = None) -> Run:
    # The marker is seen first: a run that finishes meanwhile must not pass with half of its records.
    names, path = os.listdir(folder), folder / layout.RESULTS
    try:
        records, cut_short = _read_lines(path)
        first = records[0]
        check_version(first, path)
        args, is_ours = first["args"], "protocol" in first
        if is_ours:
            protocol = parse_protocol(first["protocol"])
            at_the_end = protocol.steps == records[-1]["step"] + 1 and not cut_short
        else:
            domainbed.check_format(first, path)
            protocol = parse_protocol(domainbed.protocol_of(first))
            records, is_last = domainbed.furthest_attempt(records, path)
            at_the_end = domainbed.reached_the_end(records) and not (cut_short and is_last)
        test_envs = tuple(sorted(args["test_envs"]))
        train_envs = args.get("train_envs") or [env for env in range(len(protocol.domains)) if env not in test_envs]
        auxiliary = args.get("auxiliary", len(test_envs) == 2)
        rows = Row.read_all(folder, {} if known_rows is None else known_rows, names)
        diverged = layout.DIVERGED in names
        return Run(
            id=first.get("run_id", folder.name),
            folder=folder,
            format_version=first.get("format_version", 0),
            rows=rows if rows or "row" not in first else [Row.model_validate(first["row"])],
            algorithm=args["algorithm"],
            slot=Slot(tuple(train_envs), test_envs, args["trial_seed"], args["hparams_seed"], auxiliary),
            protocol=protocol,
            hparams=first["hparams"],
            precision=first.get("environment", {}).get("precision", "fp32"),
            diverged=diverged,
            finished=layout.DONE in names and (at_the_end or (diverged and not cut_short)),
            checkpoints=[_checkpoint(record) for record in records],
            stated_hparams="" if is_ours else domainbed.stated_hparams(first),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from None


def _read_lines(path: Path) -> tuple[list[dict[str, Any]], bool]:
    """The records, and whether a half-written last line was left out."""
    *lines, last_line = path.read_bytes().strip().splitlines()
    records = [from_json(line) for line in lines]
    try:
        return [*records, from_json(last_line)], False
    except ValueError:
        if not records:
            raise
        return records, True


def _checkpoint(record: dict[str, Any]) -> Checkpoint:
    values = record.copy()
    for key in _HEADER_KEYS:
        values.pop(key, None)
    return Checkpoint(record["step"], values)


def check_version(record: dict[str, Any], path: Path) -> None:
    if record.get("format_version", 0) > layout.FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}; upgrade oodbench to read it")


def parse_protocol(values: dict[str, Any]) -> Protocol:
    """Thousands of runs share a few protocols, so each is validated once."""
    return _parse_protocol(to_json(values))


@cache
def _parse_protocol(text: bytes) -> Protocol:
    values = from_json(text)
    if values["dataset"].startswith("CdSprites"):
        values.setdefault("validation_domain", "validation")  # Format 1 did not record it.
    return Protocol.model_validate(values)
