"""A sweep's whole graph of jobs."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import digest
from oodbench.core.plugins import load_plugins
from oodbench.datasets import DATASETS
from oodbench.jobs.dsi_plan import dsi_jobs
from oodbench.jobs.graph import STAGES, Job, Plan, Runtime
from oodbench.jobs.planning.dataset_plan import DatasetPlan, Holdout
from oodbench.jobs.planning.search import HparamSearch
from oodbench.jobs.sweep_file import Sweep, spotting_misplaced_keys
from oodbench.results.last_launch import recalling_plugins

MAX_JOBS = 200_000


def plan_sweep(sweep: Sweep, read_data: bool = True) -> Plan:
    with recalling_plugins(sweep.folder), spotting_misplaced_keys():
        return _plan(sweep, read_data)


def _plan(sweep: Sweep, read_data: bool) -> Plan:
    runtime = runtime_of(sweep)
    datasets = [DatasetPlan(sweep, name, read_data) for name in dict.fromkeys(sweep.datasets)]
    if len({plan.dataset.name for plan in datasets}) < len(datasets):
        raise UserError("two of the datasets have the same name; rename one")
    for name in sweep.per_dataset:
        if name not in (known := {*DATASETS, *(plan.dataset.name for plan in datasets)}):
            raise unknown("dataset", name, known)
    searches = [{name: HparamSearch(sweep, name, plan.dataset) for name in sweep.algorithms} for plan in datasets]
    size = sum(_size(plan, by_algorithm) for plan, by_algorithm in zip(datasets, searches, strict=True))
    if size > MAX_JOBS:
        raise UserError(f"this sweep has about {size:,} jobs, over the limit of {MAX_JOBS:,}; split it")
    jobs = {
        job.key: job
        for plan, by_algorithm in zip(datasets, searches, strict=True)
        for trial_seed in range(sweep.n_trials)
        for job in _trial_jobs(plan, by_algorithm, trial_seed)
    }
    ordered = sorted(jobs.values(), key=lambda job: STAGES.index(job.stage))
    return Plan(ordered, runtime, sweep.slurm.model_dump(exclude_unset=True))


def runtime_of(sweep: Sweep) -> Runtime:
    """Also loads the plug-ins."""
    plugins = [str(Path(path).expanduser().absolute()) for path in sweep.plugins]
    load_plugins(plugins)
    return Runtime(plugins, sweep.snapshot_seconds)


def _size(plan: DatasetPlan, searches: dict[str, HparamSearch]) -> int:
    """Counted before anything is built or read."""
    sweep, holdouts = plan.sweep, plan.holdouts()
    runs = len(holdouts) * sum(search.size for search in searches.values()) * (1 + sweep.variation.expansion)
    targets = sum(len(holdout.test_envs) for holdout in holdouts if not holdout.auxiliary)
    per_target = bool(sweep.dsi) + sum(variant.shards + 1 for variant in sweep.dsi.values())
    return sweep.n_trials * (runs + targets * len(searches) * per_target)


def _trial_jobs(plan: DatasetPlan, searches: dict[str, HparamSearch], trial_seed: int) -> Iterator[Job]:
    draws = {algorithm: list(search.runs(trial_seed)) for algorithm, search in searches.items()}
    augmented = any(hparams["data_augmentation"] for runs in draws.values() for _, hparams in runs)
    prepare = plan.prepare_job(trial_seed, augmented)
    yield prepare
    holdouts = plan.holdouts()
    for algorithm, runs in draws.items():
        search, needs = searches[algorithm].identity, [prepare.key]
        trained = [
            (holdout, plan.train_job(algorithm, holdout, trial_seed, hparams_seed, hparams, search, needs))
            for holdout in holdouts
            for hparams_seed, hparams in runs
        ]
        yield from (job for _, job in trained)
        for holdout in (holdout for holdout in holdouts if not holdout.auxiliary):
            if plan.sweep.variation.expansion:
                for run in (job for own, job in trained if own == holdout):
                    yield Job("expansion", digest("expansion", run.id), run.label, {}, run.data, [run.key])
            for target in holdout.test_envs if plan.sweep.dsi else ():
                for candidates in _candidates_by_protocol(trained, holdout, target):
                    yield from dsi_jobs(plan, holdout, target, candidates, prepare)


def _candidates_by_protocol(trained: list[tuple[Holdout, Job]], holdout: Holdout, target: int) -> list[list[Job]]:
    """A grid over backbones makes one table per backbone, each with its own selection."""
    groups = defaultdict(list)
    for own, job in trained:
        if own == holdout or (own.auxiliary and target in own.test_envs):
            groups[tuple(job.spec["protocol"]["network"].values())].append(job)
    return list(groups.values())
