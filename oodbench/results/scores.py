"""What a checkpoint's record says about its model."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.results.records import Record, Run


def validation_accuracy(record: Record, train_envs: Sequence[int]) -> float:
    return float(sum([record[f"env{env}_out_acc"] for env in train_envs]) / len(train_envs))


def in_split_accuracy(record: Record, env: int) -> float:
    return float(record[f"env{env}_in_acc"])


def mean_variation(variation: np.ndarray, informativeness: np.ndarray, delta: float) -> float | None:
    """V_f: the mean variation of the informative features. None when there are none."""
    informative = informativeness >= delta
    return float(variation[informative].mean(dtype=np.float64)) if informative.any() else None


def model_variation(run: Run, record: Record, delta: float) -> float | None:
    if "variation_delta" not in record or record["variation_delta"] == delta:
        return record.get("variation")
    path = run.folder / layout.FEATURES
    if not path.exists():
        raise UserError(f"changing delta needs {path}, which is missing")
    variation, informativeness = _per_feature(path, path.stat().st_mtime_ns)[str(record["step"])]
    return mean_variation(variation, informativeness, delta)


@lru_cache(maxsize=1)
def _per_feature(path: Path, _version: int) -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    return load_file(path)


def selectable_steps(records: Sequence[Record], train_envs: Sequence[int]) -> set[int]:
    """The last step, the most accurate, and those that some r0 would make the variation rule pick."""
    ranked = sorted(records, key=lambda record: (-validation_accuracy(record, train_envs), record["step"]))
    steps = {record["step"] for record in [*records[-1:], *ranked[:1]]}
    lowest = float("inf")
    for record in ranked:
        if record.get("variation") is not None and record["variation"] < lowest:
            lowest = record["variation"]
            steps.add(record["step"])
    return steps
