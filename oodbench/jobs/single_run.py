"""One training run in this process, outside any sweep."""

import logging

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.datasets.trial import TrialData
from oodbench.jobs import store
from oodbench.jobs.execution import execute
from oodbench.jobs.planner import runtime_of
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.holdings import Holdings
from oodbench.jobs.planning.row_plan import rows_of
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages.base import Work
from oodbench.jobs.stages.prepare import fill_cache
from oodbench.jobs.stages.train import TRAIN
from oodbench.jobs.sweep_file import Sweep
from oodbench.training.spec import reads_features

log = logging.getLogger(__name__)


def train_one(sweep: Sweep, hparams_seed: int, trial_seed: int, seed: int) -> store.State | None:
    """The sweep's first dataset and row, with all of its `test_envs` held out together, and no other domain."""
    if min(hparams_seed, trial_seed, seed) < 0:
        raise UserError("seeds should not be negative")
    runtime, folder = runtime_of(sweep), sweep.folder
    # As in DomainBed, runs with their own --seed each may compete in one cell.
    sweep = sweep.model_copy(update={"n_hparams_from": hparams_seed, "n_hparams": hparams_seed + 1, "seed": 0})
    plan = DatasetPlan(sweep, sweep.datasets[0], read_data=True)
    sweep = plan.sweep  # A CSV file may have given the domains their roles.
    if "split" not in sweep.model_fields_set and not (plan.dataset.test_domain or plan.dataset.test_domains):
        plan.sweep = sweep = sweep.model_copy(update={"split": "fixed" if sweep.test_envs else "all"})
    (holdout,) = plan.holdouts = plan.holdouts[:1]
    log.info("Training on %s", ", ".join(plan.names[env] for env in holdout.train_envs))

    known = read_json(folder / layout.JOB)["id"] if (folder / layout.JOB).exists() else None
    trial = TrialPlan(plan, rows_of(plan)[:1], trial_seed, Holdings(folder, own_id=known))
    row_plan, ((_, hparams), *_) = trial.draws[0]
    job = TRAIN.planned_run(trial, row_plan, holdout, hparams_seed, hparams, needs=[], seed=seed).job
    if known != job.id and (known or (folder / layout.RESULTS).exists()):
        raise UserError(f"{folder} holds another run; choose another --output_dir")
    if store.finished_state(folder) and not TRAIN.serves(TRAIN.Spec.parse(job.spec), folder):
        store.unmark(folder)
    if not store.finished_state(folder):
        work = Work(job, folder, folder, runtime)
        # Listing a large dataset a second time would take seconds.
        work.data = TrialData(plan.dataset, plan.contents(trial_seed), trial_seed, sweep.holdout_fraction)
        if not reads_features(hparams):
            fill_cache(work.data, hparams["data_augmentation"])
        execute(work)
    return store.finished_state(folder)
