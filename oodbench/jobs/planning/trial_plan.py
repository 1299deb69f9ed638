"""One trial on one dataset, as the stages see it while they plan their jobs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from oodbench.core import layout
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.holdings import Holdings
from oodbench.jobs.planning.holdouts import Holdout
from oodbench.jobs.planning.row_plan import RowPlan
from oodbench.results.recipes import Row


class PlannedRun(NamedTuple):
    row_plan: RowPlan
    row: Row
    holdout: Holdout
    hparams: Hparams
    job: Job


class Cell(NamedTuple):
    """One row's runs for one test domain."""

    row_plan: RowPlan
    row: Row
    holdout: Holdout
    target: int | None
    planned: list[PlannedRun]
    runs: list[str]
    """The candidates' keys. They include finished runs of the same recipe that this launch does not name."""
    auxiliary_runs: list[str]
    where: str

    @property
    def halving_jobs(self) -> list[str]:
        return [key for key in self.planned[0].job.needs if key.startswith(f"{layout.HALVING}/")]


@dataclass
class TrialPlan:
    plan: DatasetPlan
    rows: list[RowPlan]
    trial_seed: int
    holdings: Holdings
    runs: list[PlannedRun] = field(default_factory=list)
    """The train stage fills it, for the later ones."""
    inputs: dict[str, Job] = field(default_factory=dict)
    """What the runs need, by key."""

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.plan.data(self.trial_seed)

    @cached_property
    def draws(self) -> list[tuple[RowPlan, list[tuple[int, Hparams]]]]:
        return [(row, list(row.search.runs(self.trial_seed))) for row in self.rows]

    @cached_property
    def cells(self) -> list[Cell]:
        by_row: dict[str, list[PlannedRun]] = defaultdict(list)
        for run in self.runs:
            by_row[run.row.key].append(run)
        return [cell for runs in by_row.values() for cell in self._cells(runs)]

    def _cells(self, runs: list[PlannedRun]) -> Iterator[Cell]:
        row_plan, row, *_ = runs[0]
        holdouts = {run.job.key: run.holdout for run in runs}
        for key, slot in self.holdings.finished_runs(row_plan, row).items():
            if slot.trial_seed == self.trial_seed:
                holdouts[key] = Holdout(list(slot.train_envs), list(slot.test_envs), slot.auxiliary)
        for holdout in (holdout for holdout in self.plan.holdouts if not holdout.auxiliary):
            planned = [run for run in runs if run.holdout == holdout]
            own = sorted(key for key, other in holdouts.items() if other == holdout)
            targets: list[int | None] = [*holdout.test_envs] or [None]
            for target in targets:
                auxiliary = [key for key, other in holdouts.items() if other.stands_in_for(holdout, target)]
                where = f"{self.plan.describe(holdout)}, trial {self.trial_seed}"
                if target is not None and (len(holdout.test_envs) > 1 or self.plan.sweep.split == "single_source"):
                    where += f", to {self.plan.names[target]}"
                yield Cell(row_plan, row, holdout, target, planned, own, sorted(auxiliary), where)
