"""One training run in this process, outside any sweep."""

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.datasets.trial import TrialData
from oodbench.jobs import stages, store
from oodbench.jobs.execution import execute
from oodbench.jobs.planning.dataset_plan import DatasetPlan, Holdout
from oodbench.jobs.planning.search import HparamSearch
from oodbench.jobs.planning.sweep_plan import runtime_of
from oodbench.jobs.sweep_file import Sweep


def train_one(sweep: Sweep, hparams_seed: int, trial_seed: int, seed: int) -> store.State | None:
    """The sweep's first dataset and algorithm, with all of its `test_envs` held out together."""
    if min(hparams_seed, trial_seed, seed) < 0:
        raise UserError("seeds should not be negative")
    runtime, folder, algorithm = runtime_of(sweep), sweep.folder, sweep.algorithms[0]
    sweep = sweep.model_copy(update={"n_hparams_from": hparams_seed, "n_hparams": hparams_seed + 1})
    plan = DatasetPlan(sweep, sweep.datasets[0], read_data=True)
    holdout = plan.holdouts()[0]
    if sweep.split == "leave_one_out" and sweep.test_envs:
        test_envs = plan.indices(sweep.test_envs)
        holdout = Holdout([env for env in holdout.train_envs if env not in test_envs], test_envs)
    if not holdout.train_envs:
        raise UserError("test_envs leaves no domain to train on")
    search = HparamSearch(sweep, algorithm, plan.dataset)
    _, hparams = next(search.runs(trial_seed))
    job = plan.train_job(algorithm, holdout, trial_seed, hparams_seed, hparams, search.identity, needs=[], seed=seed)

    known = read_json(folder / layout.JOB)["id"] if (folder / layout.JOB).exists() else None
    if known != job.id and (known or (folder / layout.RESULTS).exists()):
        raise UserError(f"{folder} holds another run; choose another --output_dir")
    if not store.finished_state(folder):
        data = TrialData(plan.dataset, plan.contents(trial_seed), trial_seed, sweep.holdout_fraction)
        stages.prepare(data, hparams["data_augmentation"])
        execute(job, folder, folder, runtime, data)
    return store.finished_state(folder)
