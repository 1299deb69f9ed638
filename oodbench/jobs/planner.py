"""A sweep's whole graph of jobs."""

from dataclasses import replace
from pathlib import Path

from oodbench.core.errors import UserError, unknown
from oodbench.core.extras import require_extra
from oodbench.core.memory import collector_paused
from oodbench.core.plugins import load_plugins
from oodbench.datasets import DATASETS
from oodbench.jobs.graph import Job, Plan, Runtime
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.holdings import Holdings
from oodbench.jobs.planning.row_plan import RowPlan, rows_of
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages import STAGES
from oodbench.jobs.sweep_file import Sweep, spotting_misplaced_keys
from oodbench.posthoc import METHODS
from oodbench.results.imported import Imported
from oodbench.results.launches import Launches, recalling_plugins
from oodbench.results.metrics import check_metric

MAX_JOBS = 200_000


def plan_sweep(sweep: Sweep, read_data: bool = True) -> Plan:
    """It reads the output folder, and writes nothing there."""
    with recalling_plugins(sweep.folder), spotting_misplaced_keys(), collector_paused():
        return _plan(sweep, read_data)


def _plan(sweep: Sweep, read_data: bool) -> Plan:
    runtime = runtime_of(sweep)
    datasets = [DatasetPlan(sweep, name, read_data) for name in dict.fromkeys(sweep.datasets)]
    _check_names(sweep, datasets)
    rows = {plan: rows_of(plan) for plan in datasets}
    if (size := sum(_size(plan, own) for plan, own in rows.items())) > MAX_JOBS:
        raise UserError(f"this sweep has about {size:,} jobs, over the limit of {MAX_JOBS:,}; split it")
    holdings = Holdings(sweep.folder if read_data else None)
    by_stage: dict[str, dict[str, Job]] = {name: {} for name in STAGES}
    for plan, own in rows.items():
        for trial_seed in range(sweep.n_trials):
            check_metric(plan.rule_settings.metric, plan.contents(trial_seed) if read_data else None)
            trial = TrialPlan(plan, own, trial_seed, holdings)
            for job in (job for stage in STAGES.values() for job in stage.plan(trial)):
                # Rows with equal settings share the job.
                if (twin := by_stage[job.stage].get(job.id)) and twin.rows != job.rows:
                    needs = list(dict.fromkeys([*twin.needs, *job.needs]))
                    by_stage[job.stage][job.id] = replace(twin, rows=twin.rows | job.rows, needs=needs)
                by_stage[job.stage].setdefault(job.id, job)
        for row_plan, row in {run.row.key: run[:2] for run in trial.runs}.values():
            holdings.format_1.runs_of(row_plan, row)
    jobs = [job for own_jobs in by_stage.values() for job in own_jobs.values()]
    return Plan(jobs, runtime, sweep.slurm.model_dump(exclude_unset=True), dict(holdings.format_1.adopted))


def runtime_of(sweep: Sweep) -> Runtime:
    """Also loads the plug-ins, and checks that the trackers are installed."""
    for tracker in sweep.tracking:
        require_extra(tracker, "tracking")
    plugins = [str(Path(path).expanduser().absolute()) for path in sweep.plugins]
    load_plugins(plugins)
    return Runtime(plugins, sweep.snapshot_seconds, list(sweep.tracking))


def _check_names(sweep: Sweep, datasets: list[DatasetPlan]) -> None:
    if len({plan.dataset.name for plan in datasets}) < len(datasets):
        raise UserError("two of the datasets have the same name; rename one")
    if strangers := sweep.per_dataset.keys() - (known := {*DATASETS, *(plan.dataset.name for plan in datasets)}):
        raise unknown("dataset", min(strangers), known)
    if sweep.baseline and sweep.baseline not in (labels := _labels(sweep)):
        raise unknown("baseline row", sweep.baseline, labels)
    if strangers := sweep.slurm.stages.keys() - STAGES.keys():
        raise unknown("stage under [slurm]", min(strangers), STAGES)
    if strangers := {method for method, _ in sweep.variants.values()} - set(METHODS):
        raise METHODS.unknown(min(strangers))


def _size(plan: DatasetPlan, rows: list[RowPlan]) -> int:
    """Counted before anything is built or read."""
    sweep = plan.sweep
    runs = len(plan.holdouts) * sum(row.search.size for row in rows) * (1 + sweep.variation.expansion)
    cells = len(rows) * sum(len(holdout.test_envs) or 1 for holdout in plan.holdouts if not holdout.auxiliary)
    per_rule = bool(sweep.variants) + len(sweep.variants) + sum(variant.shards for variant in sweep.dsi.values())
    return sweep.n_trials * (runs + cells * len(sweep.rules) * per_rule)


def _labels(sweep: Sweep) -> set[str]:
    """A baseline may be a row that an earlier launch made."""
    earlier = [*Launches.load(sweep.folder).rows.values(), *Imported(sweep.folder).rows.values()]
    return {*sweep.plain_algorithms, *sweep.rows, *(row.label for row in earlier)}
