"""What each stage's job does. Stages import their own libraries, so that a light job starts quickly."""

import logging
from collections.abc import Callable
from pathlib import Path

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import write_json
from oodbench.core.plugins import code_version
from oodbench.datasets import DatasetRef, open_dataset
from oodbench.datasets.cache import augmentation_side
from oodbench.datasets.reading import decoding
from oodbench.datasets.trial import TrialData
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Runtime
from oodbench.results.records import read_run
from oodbench.results.rules import RuleSettings, candidates, select

log = logging.getLogger(__name__)


def run_stage(job: Job, root: Path, folder: Path, runtime: Runtime, data: Callable[[], TrialData]) -> None:
    match job.stage:
        case "prepare":
            prepare(data(), job.spec["augmented"])
        case "train":
            _train(job, data(), folder, runtime)
        case "select":
            _select(job, root, folder)
        case "diffusion":
            from oodbench.compute.snapshots import Snapshots
            from oodbench.diffusion.fitting import FitSpec, fit

            fit(FitSpec.parse(job.spec), data(), folder, Snapshots(folder, runtime.snapshot_seconds))
        case "expansion":
            from oodbench.training.expansion import measure_expansion

            if not (run_folder := root / job.needs[0]).joinpath(layout.DIVERGED).exists():
                measure_expansion(read_run(run_folder), data(), folder)
        case "transfer":
            from oodbench.dsi.transferring import transfer_shard

            transfer_shard(job.spec, data(), root, folder)
        case "dsi":
            from oodbench.dsi.scoring import write_results

            write_results(job.spec, job.needs, root, folder)


def load_data(job: Job) -> TrialData:
    dataset = open_dataset(DatasetRef.parse(job.data["ref"]))
    contents = dataset.load(job.data["trial_seed"])
    if contents.fingerprint != job.data["fingerprint"]:
        raise UserError(f"the data of {dataset.name} changed after the sweep was launched; launch it again")
    return TrialData(dataset, contents, job.data["trial_seed"], job.data["holdout_fraction"])


def prepare(data: TrialData, augmented: bool) -> None:
    size = data.dataset.image_size
    decoding.truncated_files.clear()
    for domain in data.contents.domains:
        data.cache.prepare(domain, [size, augmentation_side(domain, size) if augmented else size])
    if decoding.truncated_files:
        log.warning("%d truncated JPEGs were loaded as far as they go", len(decoding.truncated_files))


def _train(job: Job, data: TrialData, folder: Path, runtime: Runtime) -> None:
    from oodbench.compute.snapshots import Snapshots
    from oodbench.training.loop import train
    from oodbench.training.spec import TrainSpec, algorithm_class

    spec = TrainSpec.parse(job.spec)
    if code_version(algorithm_class(spec.algorithm)) != spec.code:
        raise UserError(f"the code of {spec.algorithm} changed after the sweep was launched; launch it again")
    train(spec, data, folder, job.id, Snapshots(folder, runtime.snapshot_seconds))


def _select(job: Job, root: Path, folder: Path) -> None:
    finished = [key for key in job.needs if store.finished_state(root / key)]
    runs = [read_run(root / key) for key in finished if (root / key / layout.RESULTS).stat().st_size]
    picks = {}
    for rule in job.spec["rules"]:
        if best := select(candidates(rule, runs, job.spec["target"], RuleSettings(**job.spec["settings"]))):
            if not layout.checkpoint(best.run.folder, best.record["step"]).exists():
                log.warning("The %s rule picks a checkpoint that was not kept, so DSI skips it", rule)
                continue
            picks[rule] = {"run_id": best.run.id, "step": best.record["step"], "score": best.score}
    if missing := [key for key in job.needs if key not in finished]:
        log.warning("Selected without %d of %d runs, which did not finish", len(missing), len(job.needs))
    write_json(folder / layout.SELECTION, {"format_version": layout.FORMAT_VERSION, "picks": picks, "missing": missing})
