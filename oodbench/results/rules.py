"""The four rules. Each scores the checkpoints of one target and trial, and the best score wins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from oodbench.core.errors import unknown
from oodbench.core.settings import Settings
from oodbench.results.protocol import DEFAULT_DELTA
from oodbench.results.records import Record, Run
from oodbench.results.scores import in_split_accuracy, model_variation, validation_accuracy

RuleName = Literal["validation", "variation", "leave_one_out", "oracle"]
NEAR_BEST = 0.1
"""Models within this accuracy of the best one set r0."""


class RuleSettings(Settings):
    delta: float = Field(DEFAULT_DELTA, ge=0)
    r0: float | None = Field(None, ge=0)


class Candidate(NamedTuple):
    run: Run
    record: Record
    score: float

    def test_accuracy(self, target: int) -> float:
        return in_split_accuracy(self.record, target)


def _validation(runs: Sequence[Run], target: int, settings: RuleSettings) -> list[Candidate]:
    return [
        Candidate(run, record, validation_accuracy(record, run.slot.train_envs))
        for run in runs
        if not run.auxiliary
        for record in run.checkpoints
    ]


def _variation(runs: Sequence[Run], target: int, settings: RuleSettings) -> list[Candidate]:
    measured = [
        (candidate, variation)
        for candidate in _validation(runs, target, settings)
        if (variation := model_variation(candidate.run, candidate.record, settings.delta)) is not None
    ]
    r0 = settings.r0
    if r0 is None:
        r0 = estimate_r0([candidate.score for candidate, _ in measured], [variation for _, variation in measured])
    return [candidate._replace(score=candidate.score - r0 * variation) for candidate, variation in measured]


def estimate_r0(accuracies: Sequence[float], variations: Sequence[float]) -> float:
    accuracy, variation = np.array(accuracies), np.array(variations)
    near_best = accuracy >= accuracy.max(initial=0) - NEAR_BEST
    if len(set(variation[near_best])) < 2:
        return 0.0
    return float(accuracy[near_best].std() / variation[near_best].std())


def _leave_one_out(runs: Sequence[Run], target: int, settings: RuleSettings) -> list[Candidate]:
    """The score is the accuracy on each training domain of the runs that also held that domain out."""
    held_out_accuracy = {}
    for run in runs:
        if run.auxiliary:
            (other,) = set(run.slot.test_envs) - {target}
            for record in run.checkpoints:
                key = (_draw(run), record["step"], other)
                held_out_accuracy[key] = in_split_accuracy(record, other)
    scored = []
    for run in (run for run in runs if not run.auxiliary):
        for record in run.checkpoints:
            keys = [(_draw(run), record["step"], env) for env in run.slot.train_envs]
            if all(key in held_out_accuracy for key in keys):
                scored.append(Candidate(run, record, sum([held_out_accuracy[key] for key in keys]) / len(keys)))
    return scored


def _draw(run: Run) -> tuple[str, int, str]:
    return run.slot.algorithm, run.hparams_seed, run.hparams_text


def _oracle(runs: Sequence[Run], target: int, settings: RuleSettings) -> list[Candidate]:
    finished = (run for run in runs if not run.auxiliary and not run.diverged)
    return [Candidate(run, run.checkpoints[-1], run.checkpoints[-1][f"env{target}_out_acc"]) for run in finished]


@dataclass(frozen=True)
class Rule:
    score: Callable[[Sequence[Run], int, RuleSettings], list[Candidate]]
    description: str
    no_candidate: str
    """Why finished runs can leave the rule with nothing to pick."""


RULES: dict[str, Rule] = {
    "validation": Rule(_validation, "training-domain validation accuracy", "no checkpoint was recorded"),
    "variation": Rule(
        _variation,
        "training-domain validation accuracy minus r0 times the features' variation",
        "no model has an informative feature, or variation was not recorded (it is undefined with one training domain)",
    ),
    "leave_one_out": Rule(
        _leave_one_out, "leave-one-domain-out cross-validation", "the runs that hold out a second domain are missing"
    ),
    "oracle": Rule(
        _oracle,
        "the oracle, which reads the test domain's held-out split at the last checkpoint",
        "no run reached its last step",
    ),
}


def check_rule(name: str) -> None:
    if name not in RULES:
        raise unknown("selection rule", name, RULES)


def candidates(rule: str, runs: Sequence[Run], target: int, settings: RuleSettings) -> list[Candidate]:
    return RULES[rule].score(runs, target, settings)


def select(scored: Sequence[Candidate]) -> Candidate | None:
    """Ties go as in DomainBed: to the last hyperparameter draw, then to its earliest step."""
    return max(
        scored, key=lambda c: (c.score, c.run.hparams_seed, c.run.slot.algorithm, -c.record["step"]), default=None
    )


def select_dsi_setting(rule: str, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The most accurate setting on the data that the rule may see; of equals, the cheapest there."""
    if len(results) == 1:
        return results[0]
    part = tuning_part(rule)
    return max(results, key=lambda result: (result[part]["accuracy"], -result[part]["denoiser_calls"]))


def tuning_part(rule: str) -> str:
    return "test_out" if rule == "oracle" else "validation"
