"""A table's numbers, and how they are written."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from oodbench.reports.cells import Cell
from oodbench.reports.comparisons import Difference
from oodbench.reports.tables.table import Entry, Mark
from oodbench.reports.view import Line, View
from oodbench.results.metrics import METRICS

SpreadName = Literal["stderr", "std"]
MISSING, INCOMPLETE = "X", "†"


class Spread(NamedTuple):
    mean: float
    std: float | None
    stderr: float | None

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        """With DomainBed's divisor n. One value has no spread."""
        numbers = list(values)
        mean = fmean(numbers)
        if len(numbers) == 1:
            return cls(mean, None, None)
        std = math.sqrt(fmean((number - mean) ** 2 for number in numbers))
        return cls(mean, std, std / math.sqrt(len(numbers)))


def written(value: float, metric: str, signed: bool = False) -> str:
    return f"{value:{'+' * signed}.{1 if METRICS[metric].percent else 3}f}"


def written_interval(difference: Difference, metric: str) -> str:
    if difference.limits is None:
        return "no interval"
    low, high = (written(limit, metric, signed=True) for limit in difference.limits)
    return f"[{low}, {high}]"


def written_difference(difference: Difference | None, metric: str) -> str:
    mean, interval = gain_entries(difference, metric)
    return f"{mean} {interval}" if difference and difference.limits else mean


def gain_entries(gain: Difference | None, metric: str) -> tuple[str, str]:
    """For the columns "Gain" and "95% interval"."""
    if gain is None:
        return MISSING, MISSING
    return written(gain.mean, metric, signed=True) + INCOMPLETE * gain.incomplete, written_interval(gain, metric)


class Estimate(NamedTuple):
    """One number of a table."""

    metric: str
    mean: float | None
    by_trial: dict[int, float]
    """Empty where the trials do not line up."""
    incomplete: bool

    @classmethod
    def of(cls, cell: Cell) -> Estimate:
        return cls(cell.metric, fmean(cell.values.values()) if cell.values else None, cell.values, bool(cell.gaps))

    @classmethod
    def average(cls, estimates: Sequence[Estimate], incomplete: bool = False) -> Estimate:
        first, means = estimates[0], [estimate.mean for estimate in estimates if estimate.mean is not None]
        if len(means) < len(estimates):
            return cls(first.metric, None, {}, True)
        aligned = all(estimate.by_trial.keys() == first.by_trial.keys() for estimate in estimates)
        by_trial = {trial: fmean(e.by_trial[trial] for e in estimates) for trial in first.by_trial if aligned}
        return cls(first.metric, fmean(means), by_trial, incomplete or any(e.incomplete for e in estimates))

    @classmethod
    def worst(cls, estimates: Sequence[Estimate]) -> Estimate:
        metric, means = estimates[0].metric, [estimate.mean for estimate in estimates if estimate.mean is not None]
        if len(means) < len(estimates):
            return cls(metric, None, {}, True)
        worst = max(means) if METRICS[metric].lower_is_better else min(means)
        return cls(metric, worst, {}, any(estimate.incomplete for estimate in estimates))

    def gain_over(self, base: Estimate) -> float | None:
        """Over the trials that both have. It is positive where this is the better one."""
        gains = [value - base.by_trial[trial] for trial, value in self.by_trial.items() if trial in base.by_trial]
        return METRICS[self.metric].sign * fmean(gains) if gains else None

    def entry(self, spread: SpreadName, base: Estimate | None = None) -> Entry:
        if self.mean is None:
            return Entry(MISSING)
        width = getattr(Spread.of(self.by_trial.values()), spread) if self.by_trial else None
        text = written(self.mean, self.metric) + ("" if width is None else f" ± {written(width, self.metric)}")
        return Entry(text + INCOMPLETE * self.incomplete, self._mark(base) if base else "")

    def _mark(self, base: Estimate) -> Mark:
        gain = self.gain_over(base)
        if gain is None or gain <= 1e-9:
            return ""
        own, other = Spread.of(self.by_trial.values()).std, Spread.of(base.by_trial.values()).std
        return "⇑" if own is not None and other is not None and gain > own + other else "↑"


def line_estimates(view: View, line: Line) -> list[Estimate]:
    """Each column's, then their average."""
    estimates = [Estimate.of(cell) for cell in view.cells(line)]
    return [*estimates, Estimate.average(estimates, incomplete=bool(view.sheet.absent_targets))]
