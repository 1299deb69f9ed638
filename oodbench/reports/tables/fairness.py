"""Notes on a table whose rows were not trained with the same shared hyperparameters."""

from collections import defaultdict
from typing import Any

from oodbench.datasets.base import PHOTO_HPARAMS
from oodbench.reports.sheets import Sheet


def unequal_hparams(sheet: Sheet) -> list[str]:
    """One note for each hyperparameter that some row holds at a value which another does not."""
    runs = [run for group in sheet.groups for run in group.runs]
    notes = []
    for name in PHOTO_HPARAMS:
        values: dict[str, set[Any]] = defaultdict(set)
        for run in runs:
            if name in run.hparams:
                values[run.slot.algorithm].add(run.hparams[name])
        rows = defaultdict(list)
        for algorithm in filter(values.__contains__, sheet.algorithms):
            value, *others = values[algorithm]
            rows["several values" if others else str(value)].append(algorithm)
        if len(rows) > 1:
            listed = "; ".join(f"{value} for {', '.join(algorithms)}" for value, algorithms in rows.items())
            notes.append(f"The algorithms differ in {name}: {listed}.")
    return notes
