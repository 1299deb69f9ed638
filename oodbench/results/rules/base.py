"""What a rule is: it scores the checkpoints of one cell and trial, and the best score wins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from oodbench.core.registry import Names
from oodbench.results.metrics import METRICS
from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Checkpoint, Run
from oodbench.results.scores import run_value

TuningPart = Literal["validation", "validation_domain", "leave_one_out", "test_out"]


class Candidate(NamedTuple):
    run: Run
    checkpoint: Checkpoint
    score: float
    """More is better, whichever way the metric runs."""

    def test_value(self, metric: str, target: int | None) -> float:
        """On the scored split of the test domain. With none, on the training domains' held-out splits."""
        if target is None:
            return run_value(metric, self.run, self.checkpoint, self.run.slot.train_envs, "out")
        return run_value(metric, self.run, self.checkpoint, [target], "in")


Score = Callable[[Sequence[Run], int | None, RuleSettings], list[Candidate]]
"""From a cell's runs and its test domain, if it has one, to their candidates."""


@dataclass(frozen=True)
class Rule:
    score: Score
    description: str
    """Completes "Selected by" in a caption, so it must say which data the rule reads. {metric} names the metric."""
    no_candidate: str = "it scored no checkpoint"
    """Why finished runs can leave the rule with nothing to pick."""
    tunes_on: TuningPart = "validation"
    """The data by which it picks among a post-hoc method's settings."""
    settings: tuple[str, ...] = ()
    """The fields of `RuleSettings` that it reads, besides the metric."""
    picks_any_step: bool = True
    """It may pick a checkpoint that `keep_checkpoints = "selectable"` would drop."""
    reads_auxiliary_runs: bool = False
    min_domains: int = 1
    needs_target: bool = False
    applies_to: Callable[[Run], bool] = lambda run: False
    """Where a sweep names no rules, the tables show each that applies to some run."""
    order: int = 100
    """Of its tables among the other rules'."""


RULES: Names[Rule] = Names("selection rule", "@rule(...)")


def rule(description: str, **traits: Any) -> Callable[[Score], Score]:
    """Function decorator: make the function a rule under its own name. The keywords are `Rule`'s fields."""

    def register(score: Score) -> Score:
        RULES.add(score.__name__, Rule(score, description, **traits))
        return score

    return register


def held_out(run: Run, checkpoints: Sequence[Checkpoint], envs: Sequence[int], metric: str) -> list[Candidate]:
    """A run's checkpoints, scored on the held-out splits of some domains. One whose metric is undefined is left out."""
    sign = METRICS[metric].sign
    scored = (Candidate(run, own, sign * run_value(metric, run, own, envs, "out")) for own in checkpoints)
    return [candidate for candidate in scored if not math.isnan(candidate.score)]


def candidates(name: str, runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    """Raises `Unavailable` if any run lacks predictions that the metric needs: the rest would be a smaller search."""
    if not RULES[name].reads_auxiliary_runs:
        runs = [run for run in runs if not run.slot.auxiliary]
    return RULES[name].score(runs, target, settings)


def _merit(candidate: Candidate) -> tuple[float, int, str, int]:
    """Ties go as in DomainBed: to the last hyperparameter draw, then to its earliest step."""
    return candidate.score, candidate.run.slot.hparams_seed, candidate.run.algorithm, -candidate.checkpoint.step


def select(scored: Sequence[Candidate]) -> Candidate | None:
    return max(scored, key=_merit, default=None)


def best_of_each_run(scored: Sequence[Candidate]) -> list[Candidate]:
    """The best first."""
    best: dict[str, Candidate] = {}
    for candidate in sorted(scored, key=_merit, reverse=True):
        best.setdefault(candidate.run.id, candidate)
    return list(best.values())
