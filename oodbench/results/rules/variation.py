"""Ye et al., Towards a Theoretical Framework of Out-of-Distribution Generalization, NeurIPS 2021."""

from collections.abc import Sequence

import numpy as np

from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run
from oodbench.results.rules.base import Candidate, rule
from oodbench.results.rules.validation import validation
from oodbench.results.variations import model_variation, shared_estimate

NEAR_BEST = 0.1
"""Models whose score is within this of the best one set r0."""


@rule(
    "training-domain validation {metric} minus r0 times the features' variation",
    no_candidate=(
        "no model has an informative feature, or variation was not recorded (it is undefined with one training domain)"
    ),
    settings=("delta", "r0"),
    picks_any_step=False,
    min_domains=2,
    applies_to=lambda run: "variation" in run.checkpoints[0].values,
    order=1,
)
def variation(runs: Sequence[Run], target: int | None, settings: RuleSettings) -> list[Candidate]:
    estimate = shared_estimate(runs)
    measured = [
        (candidate, value)
        for candidate in validation(runs, target, settings)
        if (value := model_variation(candidate.run, candidate.checkpoint, settings.delta, estimate)) is not None
    ]
    r0 = settings.r0
    if r0 is None:
        r0 = estimate_r0([candidate.score for candidate, _ in measured], [value for _, value in measured])
    return [candidate._replace(score=candidate.score - r0 * value) for candidate, value in measured]


def estimate_r0(scores: Sequence[float], variations: Sequence[float]) -> float:
    score, variation = np.array(scores), np.array(variations)
    near_best = score >= score.max(initial=-np.inf) - NEAR_BEST
    if len(set(variation[near_best])) < 2:
        return 0.0
    return float(score[near_best].std() / variation[near_best].std())
