"""A model's variation as records hold it, and which of its two estimates a rule compares.

Runs of format 1 have only the plain estimate, which is higher than the corrected one. The two are never compared.
"""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.results.records import Checkpoint, Run

PLAIN, CORRECTED = "variation", "variation_corrected"
UNCORRECTED_NOTE = (
    "Where a run has no variation corrected for small samples, all runs that it competes with are ranked by the "
    "plain estimate."
)
_INFORMATIVENESS_ROW = 1
_ROWS = {PLAIN: 0, CORRECTED: 2}


def variation_figures(per_feature: np.ndarray, delta: float) -> dict[str, Any]:
    """A record's keys, from its rows of variation, informativeness and corrected variation."""
    informative = int((per_feature[_INFORMATIVENESS_ROW] >= delta).sum())
    means = {key: _mean(per_feature, key, delta) for key in _ROWS}
    return {**means, "variation_delta": delta, "informative_features": informative}


def shared_estimate(runs: Iterable[Run]) -> str:
    """The corrected estimate if every measured checkpoint has it, else the plain one."""
    records = (checkpoint.values for run in runs for checkpoint in run.checkpoints)
    return PLAIN if any(PLAIN in values and CORRECTED not in values for values in records) else CORRECTED


def model_variation(run: Run, checkpoint: Checkpoint, delta: float, estimate: str) -> float | None:
    if checkpoint.values.get("variation_delta", delta) == delta:
        return checkpoint.values.get(estimate)
    path = run.folder / layout.FEATURES
    if not path.exists():
        raise UserError(f"changing delta needs {path}, which is missing")
    return _mean(_per_feature(path, path.stat().st_mtime_ns)[str(checkpoint.step)], estimate, delta)


def least_varied_steps(best_first: Iterable[Checkpoint]) -> set[int]:
    """The steps that some r0 would make the variation rule pick, under either estimate."""
    steps, lowest = set(), dict.fromkeys(_ROWS, float("inf"))
    for checkpoint in best_first:
        for key in _ROWS:
            if (value := checkpoint.values.get(key)) is not None and value < lowest[key]:
                lowest[key] = value
                steps.add(checkpoint.step)
    return steps


def _mean(per_feature: np.ndarray, estimate: str, delta: float) -> float | None:
    """V_f: the mean variation of the informative features. None when there are none."""
    informative = per_feature[_INFORMATIVENESS_ROW] >= delta
    return float(per_feature[_ROWS[estimate]][informative].mean(dtype=np.float64)) if informative.any() else None


@lru_cache(maxsize=1)
def _per_feature(path: Path, _version: int) -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    return load_file(path)
