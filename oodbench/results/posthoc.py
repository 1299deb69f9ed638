"""A post-hoc job's record, read and typed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict
from pydantic_core import from_json

from oodbench.core import layout
from oodbench.results.metrics import METRICS
from oodbench.results.parts import LEAVE_ONE_OUT
from oodbench.results.predictions import Predictions, Unavailable, read_predictions
from oodbench.results.recipes import Damaged, PosthocRow
from oodbench.results.records import check_version
from oodbench.results.rules import RULES, Candidate

Takes = Literal["picked", "cell"]
"""The model that the rule picks, or the best checkpoint of each of the cell's runs."""
Sees = Literal["image", "stream"]
"""One test image at a time, or many unlabelled ones."""
AS_TRAINED = "as trained"
"""The variant that does nothing. It gives a row's own figure where the test images are corrupted."""
COSTS = "costs.json"
"""Timings differ between equal jobs, so they are kept apart from the record."""
COST_FIELDS = ("seconds_per_image", "base_seconds_per_image")


class Scores(BaseModel):
    """Of one setting on one part of the data. A tuning part has only what a choice needs."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    accuracy: float
    metrics: dict[str, float] = {}
    """The others, where they are defined."""
    seconds_per_image: float | None = None
    """As if nothing were cached. On a CPU these are core-seconds."""
    base_seconds_per_image: float | None = None
    """Likewise, of the model alone."""
    denoiser_calls: float = 0.0
    images: int = 0
    base_accuracy: float = 0.0
    level_shares: list[float] = []
    """Of the images that ended at each of DSI's levels; level 0 is untouched."""
    corrected: int = 0
    spoilt: int = 0
    preservation: list[float | None] = []
    correction: list[float | None] = []

    def value(self, metric: str) -> float | None:
        return self.accuracy if metric == "accuracy" else self.metrics.get(metric)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude=set(COST_FIELDS))


class Tried(NamedTuple):
    setting: dict[str, Any]
    parts: dict[str, Scores]

    @property
    def test(self) -> Scores:
        return self.parts["test"]

    def as_json(self) -> dict[str, Any]:
        return {"setting": self.setting, **{part: scores.as_json() for part, scores in self.parts.items()}}

    @classmethod
    def parse(cls, values: dict[str, Any], costs: dict[str, float]) -> Tried:
        values = values | {"test": values["test"] | costs}
        return cls(values["setting"], {part: Scores(**own) for part, own in values.items() if part != "setting"})


def best_on(part: str, metric: str, tried: Sequence[Tried]) -> Tried | None:
    """Of equals, the one with the fewest denoiser calls there, then the first."""
    if len(tried) == 1:
        return tried[0]
    merits = [
        (METRICS[metric].sign * value, -scores.denoiser_calls, -number)
        for number, own in enumerate(tried)
        if (scores := own.parts.get(part)) and (value := scores.value(metric)) is not None
    ]
    return tried[-max(merits)[2]] if merits else None


class Member(NamedTuple):
    """One checkpoint of one particular training."""

    run_id: str
    step: int
    stamp: str = ""

    @classmethod
    def of(cls, candidate: Candidate) -> Member:
        return cls(candidate.run.id, candidate.checkpoint.step, candidate.run.stamp)

    def checkpoint(self, root: Path) -> Path:
        return layout.checkpoint(root / self.run_id, self.step)


@dataclass(frozen=True)
class Applied:
    """A post-hoc method applied to the models of one cell, with every setting that it tried."""

    folder: Path
    format_version: int
    method: str
    takes: Takes
    sees: Sees
    target: int | None
    rules: list[str]
    members: list[Member]
    """The rule's pick comes first."""
    tried: list[Tried]
    record: dict[str, Any]
    """The whole file, for what is particular to a method."""
    entry: dict[str, Any]
    """Likewise its entry in the file's `models`."""
    rows: list[PosthocRow] = field(default_factory=list)
    timed_on: str | None = None
    """`cpu`, or a GPU's name."""

    def was_made_from(self, ranked: Sequence[Candidate]) -> bool:
        """`ranked` is each run's best checkpoint now, the best first."""
        return self.members == [Member.of(pick) for pick in ranked[: 1 if self.takes == "picked" else None]]

    def tuned_on(self, rule: str) -> str:
        """The part that chooses among its settings. Format 1 used the validation splits for leave-one-out too."""
        part = RULES[rule].tunes_on
        return "validation" if self.format_version == 1 and part == LEAVE_ONE_OUT else part

    def chosen(self, rule: str, metric: str = "accuracy") -> Tried | None:
        """The best setting on the data that the rule may see. None if the job was made for other data or metric."""
        if metric != self.record.get("metric", "accuracy"):
            return None
        return best_on(self.tuned_on(rule), metric, self.tried)

    def predictions(self, tried: Tried, part: str = "test") -> Predictions:
        """They are stored for the chosen setting, on the test part."""
        stored, number = read_predictions(self.folder), self.tried.index(tried)
        if part != "test":
            raise Unavailable(f"no predictions were stored for the {part} part")
        return Predictions.pooled([stored.get(name, number) for name in self.entry["predicted"]])


def read_all_applied(root: Path) -> tuple[list[Applied], list[str]]:
    """The post-hoc results in a sweep's folder, and notes on those that cannot be read."""
    found, notes, known_rows = [], [], dict[str, PosthocRow]()
    for path in sorted([*root.glob(f"dsi/*/{layout.DSI_RESULTS}"), *root.glob(f"posthoc/*/{layout.POSTHOC_RESULTS}")]):
        try:
            found += read_applied(path, known_rows)
        except Damaged as error:
            notes.append(f"Left out: {error}")
    return found, notes


def read_applied(path: Path, known_rows: dict[str, PosthocRow] | None = None) -> list[Applied]:
    try:
        record = from_json(path.read_bytes())
        check_version(record, path)
        costs = from_json(costs_path.read_bytes()) if (costs_path := path.with_name(COSTS)).exists() else {}
        rows = PosthocRow.read_all(path.parent, {} if known_rows is None else known_rows)
        return [
            Applied(
                folder=path.parent,
                format_version=record.get("format_version", 1),
                method=record.get("method", "dsi"),
                takes=record.get("takes", "picked"),
                sees=record.get("sees", "image"),
                target=record["target"],
                rules=entry["rules"],
                members=[Member(*member) for member in entry.get("members", [(entry["run_id"], entry["step"])])],
                tried=[
                    Tried.parse(values, costs["settings"][number] if costs else {})
                    for number, values in enumerate(entry["results"])
                ],
                record=record,
                entry=entry,
                rows=rows or [PosthocRow.model_validate(row) for row in record.get("rows", ())],
                timed_on=costs.get("device"),
            )
            for entry in record["models"]
        ]
    except ValueError, LookupError, TypeError:
        raise Damaged(f"{path} is damaged") from None
