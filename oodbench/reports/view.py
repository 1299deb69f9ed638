"""A sheet as one table shows it: under one rule, in one metric."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oodbench.reports.cells import Cell, Column, Outcome
from oodbench.reports.comparisons import Difference, difference
from oodbench.reports.sheets import Sheet
from oodbench.results.metrics import METRICS

IMBALANCE = 2
"""Test classes are imbalanced when the largest has more than this many times the images of the smallest."""


class Line(NamedTuple):
    """A row, alone or with a post-hoc method."""

    row: str
    variant: str | None = None


@dataclass(frozen=True)
class View:
    sheet: Sheet
    rule: str
    metric: str = "accuracy"
    baseline: str | None = None
    """One of the sheet's rows."""
    refused_metric: str | None = None
    """One that was asked for, of runs that stored no predictions."""

    @cached_property
    def lines(self) -> list[Line]:
        sheet = self.sheet
        return [Line(row, variant) for row in sheet.rows for variant in [None, *sheet.variants(self.rule, row)]]

    def cell(self, line: Line, column: Column) -> Cell:
        return self.sheet.cell(self.rule, *line, column, self.metric)

    def cells(self, line: Line) -> list[Cell]:
        return [self.cell(line, column) for column in self.sheet.columns]

    def outcomes(self, line: Line) -> list[Outcome]:
        return [outcome for cell in self.cells(line) for outcome in cell.outcomes.values()]

    def difference(
        self, line: Line, base: Line, column: Column | None = None, base_rule: str | None = None
    ) -> Difference | None:
        """In one column, or else in the average of them all."""
        columns, base_view = [column] if column else self.sheet.columns, replace(self, rule=base_rule or self.rule)
        found = difference([self.cell(line, own) for own in columns], [base_view.cell(base, own) for own in columns])
        return found._replace(incomplete=True) if found and len(columns) > 1 and self.sheet.absent_targets else found

    def gain(self, line: Line, base: Line, base_rule: str | None = None) -> Difference | None:
        """The average difference, positive where `line` is the better one."""
        found = self.difference(line, base, base_rule=base_rule)
        return found and found._replace(mean=METRICS[self.metric].sign * found.mean + 0.0)

    def against_baseline(self, line: Line, column: Column | None = None) -> Difference | None:
        if self.baseline is None or line == Line(self.baseline):
            return None
        return self.difference(line, Line(self.baseline), column)

    @cached_property
    def imbalanced_columns(self) -> set[Column]:
        """As far as stored predictions tell. Rows share their test images, so the first that has any decides."""
        found = set()
        for column in self.sheet.columns:
            stored = (self.sheet.cell(self.rule, row, None, column).stored_predictions() for row in self.sheet.rows)
            for predictions in next(filter(None, stored), {}).values():
                counts = np.bincount(predictions.labels)
                if counts.max() > IMBALANCE * counts[counts > 0].min():
                    found.add(column)
        return found


def views_of(sheet: Sheet, rules: Sequence[str], metric: str | None, baseline: str | None) -> list[View]:
    """By default, in each metric that the sheet's rows are selected by, and against its own baseline."""
    baseline = sheet.baseline if baseline is None else baseline if baseline in sheet.rows else None
    if metric not in (None, "accuracy"):
        cells = [
            sheet.cell(rule, row, None, column) for rule in rules for row in sheet.rows for column in sheet.columns
        ]
        if any(cell.outcomes for cell in cells) and not any(cell.stored_predictions() for cell in cells):
            return [View(sheet, rule, "accuracy", baseline, refused_metric=metric) for rule in rules]
    return [View(sheet, rule, own, baseline) for rule in rules for own in ([metric] if metric else sheet.metrics)]
