"""What a metric is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from oodbench.core.errors import UserError
from oodbench.core.registry import Names
from oodbench.datasets.base import Contents
from oodbench.results.predictions import MAX_FULL_CLASSES, Predictions

Measure = Callable[[Predictions], float]
"""NaN where the images leave it undefined."""


@dataclass(frozen=True)
class Metric:
    measure: Measure
    description: str
    """Its name within a sentence."""
    lower_is_better: bool = False
    percent: bool = True
    """It is a share, which tables show in percent."""
    needs_groups: bool = False
    needs_probabilities: bool = False
    """It reads every class's probability."""

    def __call__(self, predictions: Predictions) -> float:
        return float(self.measure(predictions))

    @property
    def sign(self) -> int:
        """Times a value, it gives a score of which more is better."""
        return -1 if self.lower_is_better else 1

    @property
    def scale(self) -> int:
        """Times a value, it gives the figure that tables show."""
        return 100 if self.percent else 1


METRICS: Names[Metric] = Names("metric", "@metric(...)")


def metric(description: str, **traits: Any) -> Callable[[Measure], Measure]:
    """Function decorator: make the function a metric under its own name. The keywords are `Metric`'s fields."""

    def register(measure: Measure) -> Measure:
        METRICS.add(measure.__name__, Metric(measure, description, **traits))
        return measure

    return register


def check_metric(name: str, contents: Contents | None = None) -> None:
    """Refuse a metric that is unknown, or that a dataset's predictions could not give."""
    wanted = METRICS[name]
    if contents is None:
        return
    if wanted.needs_groups and not contents.groups:
        raise UserError(f"the metric {name} needs groups, and the dataset has none; a CSV gives them in a group column")
    if wanted.needs_probabilities and len(contents.classes) > MAX_FULL_CLASSES:
        raise UserError(
            f"the metric {name} needs every class's probability, which is stored only for up to {MAX_FULL_CLASSES}"
            f" classes; the dataset has {len(contents.classes)}"
        )


def accuracy_by(kinds: np.ndarray, predictions: Predictions) -> np.ndarray:
    """The accuracy on each kind of image that occurs. Images of kind -1 are left out."""
    bins = kinds.astype(np.intp) + 1
    totals = np.bincount(bins, predictions.weights)[1:]
    right = np.bincount(bins, predictions.weights * predictions.hits)[1:]
    return right[totals > 0] / totals[totals > 0]
