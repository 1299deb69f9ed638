"""What a checkpoint's record and predictions say about its model."""

import math
from collections.abc import Sequence

from oodbench.results.metrics import METRICS
from oodbench.results.predictions import Predictions, PredictionSet, read_predictions, split_name
from oodbench.results.records import Checkpoint, Part, Run
from oodbench.results.variations import least_varied_steps


def value_of(
    metric: str, checkpoint: Checkpoint, envs: Sequence[int], part: Part, predictions: PredictionSet | None
) -> float:
    """A metric on those domains' splits together, each domain weighing the same. NaN where it is undefined.

    A domain whose split is empty has no record and is skipped. Accuracy needs no predictions.
    """
    recorded = [env for env in envs if f"env{env}_{part}_acc" in checkpoint.values]
    if not recorded:
        return math.nan
    if metric == "accuracy":
        return sum([checkpoint.accuracy(env, part) for env in recorded]) / len(recorded)
    assert predictions is not None
    splits = [predictions.get(split_name(env, part), checkpoint.step) for env in recorded]
    return METRICS[metric](Predictions.pooled(splits))


def run_value(metric: str, run: Run, checkpoint: Checkpoint, envs: Sequence[int], part: Part) -> float:
    """`value_of`, for a finished run. Raises `Unavailable` if the metric needs predictions that it lacks."""
    return value_of(metric, checkpoint, envs, part, None if metric == "accuracy" else read_predictions(run.folder))


def held_out_scores(
    metric: str, checkpoints: Sequence[Checkpoint], envs: Sequence[int], predictions: PredictionSet | None
) -> list[tuple[Checkpoint, float]]:
    """Each checkpoint's score on the domains' held-out splits, where it has one. More is better."""
    sign = METRICS[metric].sign
    scored = ((own, sign * value_of(metric, own, envs, "out", predictions)) for own in checkpoints)
    return [(checkpoint, score) for checkpoint, score in scored if not math.isnan(score)]


def validation_accuracy(checkpoint: Checkpoint, train_envs: Sequence[int]) -> float:
    return value_of("accuracy", checkpoint, train_envs, "out", None)


def selectable_steps(
    checkpoints: Sequence[Checkpoint],
    train_envs: Sequence[int],
    validating_envs: Sequence[int] = (),
    metric: str = "accuracy",
    predictions: PredictionSet | None = None,
) -> set[int]:
    """The last step, the best by each kind of validation, and those that some r0 would make the variation rule pick."""

    def ranked(envs: Sequence[int]) -> list[Checkpoint]:
        scored = held_out_scores(metric, checkpoints, envs, predictions)
        return [checkpoint for checkpoint, _ in sorted(scored, key=lambda pair: (-pair[1], pair[0].step))]

    by_validation = ranked(train_envs)
    steps = {checkpoint.step for checkpoint in [*checkpoints[-1:], *by_validation[:1], *ranked(validating_envs)[:1]]}
    return steps | least_varied_steps(by_validation)
