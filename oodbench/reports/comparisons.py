"""Paired differences between two lines of a table, with 95% intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from oodbench.reports.cells import Cell, Outcome
from oodbench.results.metrics import METRICS, Metric
from oodbench.results.predictions import Predictions, Unavailable

NORMAL_95 = 1.959964
_FOLDS = 40
_TIE = 1e-9
_jackknives: WeakKeyDictionary[Cell, dict[int, np.ndarray]] = WeakKeyDictionary()
"""By trial. A cell is compared with many others."""


class Difference(NamedTuple):
    mean: float
    half_width: float | None
    """None for one trial whose images cannot be paired."""
    unit: Literal["trials", "images"]
    incomplete: bool = False

    @property
    def limits(self) -> tuple[float, float] | None:
        return None if self.half_width is None else (self.mean - self.half_width, self.mean + self.half_width)

    @property
    def includes_zero(self) -> bool:
        return abs(self.mean) <= (self.half_width or 0) + _TIE


def difference(own: Sequence[Cell], base: Sequence[Cell]) -> Difference | None:
    """The mean over some columns of `own` less `base`, in the trials that all of those cells have."""
    pairs, cells = list(zip(own, base, strict=True)), [*own, *base]
    trials = sorted(set.intersection(*(set(cell.values) for cell in cells)))
    if not trials:
        return None
    by_trial = [fmean(a.values[trial] - b.values[trial] for a, b in pairs) for trial in trials]
    incomplete = any(cell.gaps or len(cell.values) > len(trials) for cell in cells)
    if len(trials) > 1:
        return Difference(fmean(by_trial), trial_half_width(by_trial), "trials", incomplete)
    # Domains are independent. Columns that test on the same one are taken as fully correlated, which errs wide.
    by_target: dict[int | None, float] = defaultdict(float)
    try:
        for a, b in pairs:
            by_target[a.outcomes[trials[0]].group.target] += _image_half_width(a, b, trials[0]) / len(pairs)
    except Unavailable:
        return Difference(by_trial[0], None, "images", incomplete)
    half_width = math.hypot(*by_target.values())
    return Difference(by_trial[0], half_width if math.isfinite(half_width) else None, "images", incomplete)


def trial_half_width(differences: Sequence[float]) -> float | None:
    n = len(differences)
    return _student_95(n) * stdev(differences) / math.sqrt(n) if n > 1 else None


def _student_95(n: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(n - 1, 0.975))


def _image_half_width(own: Cell, base: Cell, trial: int) -> float:
    metric, pair = METRICS[own.metric], (own.outcomes[trial], base.outcomes[trial])
    if own.metric == "accuracy" and pair[0].group.target is not None:
        return 100 * accuracy_half_width(*_disagreements(*pair))
    for cell, predictions in zip((own, base), _paired(*pair), strict=True):
        if trial not in _jackknives.setdefault(cell, {}):
            _jackknives[cell][trial] = jackknife(metric, predictions)
    return metric.scale * jackknife_half_width(_jackknives[own][trial] - _jackknives[base][trial])


def _paired(own: Outcome, base: Outcome) -> tuple[Predictions, Predictions]:
    first, second = own.predictions(), base.predictions()
    if not (np.array_equal(first.indices, second.indices) and np.array_equal(first.labels, second.labels)):
        raise Unavailable("they were scored on different images")
    return first, second


def _disagreements(own: Outcome, base: Outcome) -> tuple[int, int, int]:
    """How many images only `own` gets right, how many only `base` does, and how many there are."""
    for method, plain, order in ((own, base, 1), (base, own, -1)):
        # A post-hoc record counts them against its own model, so it needs no stored predictions.
        if method.tried and not plain.tried and method.pick == plain.pick:
            test = method.tried.test
            up, down = (test.corrected, test.spoilt)[::order]
            return up, down, test.images
    first, second = (predictions.hits for predictions in _paired(own, base))
    return int((first & ~second).sum()), int((second & ~first).sum()), len(first)


def paired_variance(up: float, down: float, n: float) -> float:
    """Of the difference between two accuracies on the same n images."""
    return ((up + down) / n - ((up - down) / n) ** 2) / n


def accuracy_half_width(up: int, down: int, n: int) -> float:
    """Half an image in each cell of the 2 x 2 table keeps it wide enough when few disagree (Agresti and Min, 2005)."""
    return NORMAL_95 * math.sqrt(paired_variance(up + 0.5, down + 0.5, n + 2))


def jackknife(metric: Metric, predictions: Predictions) -> np.ndarray:
    """The metric without each fold of the images in turn. Models with the same images get the same folds."""
    n = len(predictions)
    shuffled = np.random.default_rng(0).permutation(n)
    # Dealing the classes out in turn spreads a rare one over as many folds as it can fill.
    folds = np.empty(n, int)
    folds[shuffled[np.argsort(predictions.labels[shuffled], kind="stable")]] = np.arange(n) % _FOLDS
    if n < 2:
        return np.full(2, np.nan)
    return np.array([metric(predictions.take(np.flatnonzero(folds != fold))) for fold in range(min(n, _FOLDS))])


def jackknife_half_width(differences: np.ndarray) -> float:
    return _student_95(len(differences)) * math.sqrt((len(differences) - 1) * differences.var())
