"""What the output folder already holds that a plan must take into account."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

from oodbench.jobs.planning.format1 import Format1
from oodbench.jobs.planning.row_plan import RowPlan
from oodbench.results.recipes import Row
from oodbench.results.records import Run, Slot, read_runs


class Holdings:
    """With no folder, as in a dry run, it holds nothing. `own_id` is given where the folder is one run's."""

    def __init__(self, root: Path | None, own_id: str | None = None) -> None:
        self._root = root if root and root.is_dir() else None
        self.format_1 = Format1(self._root, lambda: self._runs, own_id)

    @cached_property
    def _runs(self) -> list[Run]:
        found = read_runs(self._root)[0] if self._root else []
        return [run for run in found if run.finished and run.folder.name == run.id]

    @cached_property
    def _by_recipe(self) -> dict[str, list[Run]]:
        by_recipe = defaultdict(list)
        for run in self._runs:
            for row in run.rows:
                by_recipe[row.recipe.key].append(run)
        return by_recipe

    def finished_runs(self, row_plan: RowPlan, row: Row) -> dict[str, Slot]:
        """Those of the row's recipe, by job key."""
        runs = [*self._by_recipe.get(row.recipe.key, ()), *self.format_1.runs_of(row_plan, row)]
        return {run.id: run.slot for run in runs}
