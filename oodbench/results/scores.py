"""What a checkpoint's record says about its model."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.results.records import Checkpoint, Run


def validation_accuracy(checkpoint: Checkpoint, train_envs: Sequence[int]) -> float:
    return sum([checkpoint.accuracy(env, "out") for env in train_envs]) / len(train_envs)


def mean_variation(variation: np.ndarray, informativeness: np.ndarray, delta: float) -> float | None:
    """V_f: the mean variation of the informative features. None when there are none."""
    informative = informativeness >= delta
    return float(variation[informative].mean(dtype=np.float64)) if informative.any() else None


def model_variation(run: Run, checkpoint: Checkpoint, delta: float) -> float | None:
    if checkpoint.values.get("variation_delta", delta) == delta:
        return checkpoint.values.get("variation")
    path = run.folder / layout.FEATURES
    if not path.exists():
        raise UserError(f"changing delta needs {path}, which is missing")
    variation, informativeness = _per_feature(path, path.stat().st_mtime_ns)[str(checkpoint.step)]
    return mean_variation(variation, informativeness, delta)


@lru_cache(maxsize=1)
def _per_feature(path: Path, _version: int) -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    return load_file(path)


def selectable_steps(checkpoints: Sequence[Checkpoint], train_envs: Sequence[int]) -> set[int]:
    """The last step, the most accurate, and those that some r0 would make the variation rule pick."""
    ranked = sorted(checkpoints, key=lambda checkpoint: (-validation_accuracy(checkpoint, train_envs), checkpoint.step))
    steps = {checkpoint.step for checkpoint in [*checkpoints[-1:], *ranked[:1]]}
    lowest = float("inf")
    for step, values in ranked:
        if values.get("variation") is not None and values["variation"] < lowest:
            lowest = values["variation"]
            steps.add(step)
    return steps
