"""What a checkpoint's record and predictions say about its model."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from oodbench.results.metrics import METRICS
from oodbench.results.predictions import Predictions, PredictionSet, read_predictions, split_name
from oodbench.results.records import Checkpoint, Part, Run
from oodbench.results.variations import least_varied_steps

_measured: WeakKeyDictionary[Run, dict[tuple[object, ...], float]] = WeakKeyDictionary()
"""Several rules, and every post-hoc line, ask for the same figures."""


def value_of(
    metric: str, checkpoint: Checkpoint, envs: Sequence[int], part: Part, predictions: PredictionSet | None
) -> float:
    """A metric on those domains' splits together, each domain weighing the same. NaN where it is undefined.

    A domain whose split is empty has no record and is skipped. Accuracy needs no predictions.
    """
    accuracies = {env: own for env in envs if (own := checkpoint.values.get(f"env{env}_{part}_acc")) is not None}
    if not accuracies:
        return math.nan
    if metric == "accuracy":
        return sum(accuracies.values()) / len(accuracies)
    assert predictions is not None
    splits = [predictions.get(split_name(env, part), checkpoint.step) for env in accuracies]
    return METRICS[metric](Predictions.pooled(splits))


def run_value(metric: str, run: Run, checkpoint: Checkpoint, envs: Sequence[int], part: Part) -> float:
    """`value_of`, for a finished run. Raises `Unavailable` if the metric needs predictions that it lacks."""
    if metric == "accuracy":
        return value_of(metric, checkpoint, envs, part, None)
    known, key = _measured.setdefault(run, {}), (metric, checkpoint.step, part, *envs)
    if key not in known:
        known[key] = value_of(metric, checkpoint, envs, part, read_predictions(run.folder))
    return known[key]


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
        scores = {
            own.step: METRICS[metric].sign * value_of(metric, own, envs, "out", predictions) for own in checkpoints
        }
        scored = (checkpoint for checkpoint in checkpoints if not math.isnan(scores[checkpoint.step]))
        return sorted(scored, key=lambda checkpoint: (-scores[checkpoint.step], checkpoint.step))

    by_validation = ranked(train_envs)
    steps = {checkpoint.step for checkpoint in [*checkpoints[-1:], *by_validation[:1], *ranked(validating_envs)[:1]]}
    return steps | least_varied_steps(by_validation)
