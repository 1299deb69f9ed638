"""One cell of a table: each trial's result, and whatever is missing from it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from oodbench.results.collection import Group
from oodbench.results.metrics import METRICS
from oodbench.results.posthoc import AS_TRAINED, Applied, Tried
from oodbench.results.predictions import Predictions, Unavailable, read_predictions, split_name
from oodbench.results.rules import Candidate

_MAX_LISTED = 4
_BASE_TOLERANCE = 0.01


class Column(NamedTuple):
    train_envs: tuple[int, ...]
    target: int | None
    """None where every domain is trained on. The training domains' held-out splits then stand in for test images."""


class Outcome(NamedTuple):
    """One trial's result."""

    accuracy: float
    """In percent."""
    pick: Candidate
    group: Group
    applied: Applied | None = None
    tried: Tried | None = None
    """The post-hoc setting that the rule chose."""

    def predictions(self) -> Predictions:
        """On the test images. Raises `Unavailable` if none were stored."""
        if self.applied and self.tried:
            return self.applied.predictions(self.tried)
        return Predictions.pooled(list(self.plain_predictions().values()))

    def plain_predictions(self) -> dict[int, Predictions]:
        """Of the picked model without any post-hoc method, by domain."""
        (run, checkpoint, _), target = self.pick, self.group.target
        envs, part = (run.slot.train_envs, "out") if target is None else ([target], "in")
        stored, recorded = read_predictions(run.folder), checkpoint.values
        return {
            env: stored.get(split_name(env, part), checkpoint.step)
            for env in envs
            if f"env{env}_{part}_acc" in recorded
        }


@dataclass(eq=False)
class Cell:
    metric: str = "accuracy"
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    values: dict[int, float] = field(default_factory=dict)
    """Each outcome's metric, on the scale that tables show."""
    gaps: list[str] = field(default_factory=list)
    """Whatever is missing from it."""

    def add(self, trial: int, outcome: Outcome, value: float) -> None:
        self.outcomes[trial], self.values[trial] = outcome, value

    def with_posthoc(self, rule: str, variant: str, name: str) -> Cell:
        """From a cell of accuracies, that of a post-hoc method on the same picks."""
        cell, reasons = Cell(), defaultdict(list)
        for trial, outcome in self.outcomes.items():
            try:
                found = outcome.group.applied(rule, variant)
            except Unavailable as error:
                reasons[f"{name}'s settings cannot be chosen: {error}"].append(trial)
                continue
            if found is None:
                lack = "run on the checkpoint that the rule picks" if variant in outcome.group.posthoc else "finished"
                reasons[f"{name} has not {lack}"].append(trial)
                continue
            applied, tried = found
            accuracy = 100 * tried.test.accuracy
            cell.add(trial, outcome._replace(accuracy=accuracy, applied=applied, tried=tried), accuracy)
            if variant != AS_TRAINED and abs(tried.test.base_accuracy - outcome.accuracy / 100) > _BASE_TOLERANCE:
                reasons[f"the checkpoint scored differently in the {name} job than in training"].append(trial)
        cell.gaps = [*self.gaps, *gaps_of(reasons)]
        return cell

    def measured(self, name: str) -> Cell:
        """Another metric of the same models. A trial that cannot give it is left out, and named."""
        cell, reasons, metric = Cell(name), defaultdict(list), METRICS[name]
        for trial, outcome in self.outcomes.items():
            try:
                value = metric(outcome.predictions())
            except Unavailable as error:
                reasons[f"no {metric.description}: {error}"].append(trial)
                continue
            if math.isfinite(value):
                cell.add(trial, outcome, metric.scale * value)
            else:
                cause = ", which have no groups" * metric.needs_groups
                reasons[f"{metric.description} is undefined on these images{cause}"].append(trial)
        cell.gaps = [*self.gaps, *gaps_of(reasons)]
        return cell

    def stored_predictions(self) -> dict[int, Predictions]:
        """By trial, where there are any."""
        found = {}
        for trial, outcome in self.outcomes.items():
            with suppress(Unavailable):
                found[trial] = outcome.predictions()
        return found


def gaps_of(trials_by_reason: Mapping[str, list[int]]) -> list[str]:
    return [f"{reason} (trial {listed(trials)})" for reason, trials in trials_by_reason.items()]


def listed(numbers: Iterable[int]) -> str:
    distinct = sorted(set(numbers))
    more = f" and {len(distinct) - _MAX_LISTED} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(map(str, distinct[:_MAX_LISTED])) + more
