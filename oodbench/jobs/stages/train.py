"""Training one classifier."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from oodbench.core import layout
from oodbench.core.files import write_text
from oodbench.core.hashing import seed_hash
from oodbench.core.plugins import code_version
from oodbench.datasets import Dataset
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.checks import check_run
from oodbench.jobs.planning.holdouts import Holdout
from oodbench.jobs.planning.row_plan import RowPlan
from oodbench.jobs.planning.trial_plan import PlannedRun, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.jobs.stages.features import FEATURES
from oodbench.jobs.stages.prepare import PREPARE
from oodbench.jobs.stages.select import keeps_stand_ins
from oodbench.networks.weights import initial_weights
from oodbench.results import predictions
from oodbench.results.catalogue import write_catalogue
from oodbench.results.halving import decisions_among
from oodbench.results.imported import job_spec
from oodbench.results.records import read_run
from oodbench.results.rules import RULES
from oodbench.training.disk import run_bytes
from oodbench.training.spec import (
    KEEP_LEVELS,
    SWAD_SUFFIX,
    TrainSpec,
    algorithm_class,
    domains_per_step,
    reads_features,
)
from oodbench.training.tracking import TrackedRun

_NOT_IN_THE_ID = {"protocol", "hparams", "keep", "keeps_picks", "delta", "metric"}
"""The first two enter it in a shorter form. The others decide what is kept and shown, not what is trained."""
_TRACKED = {"algorithm", "hparams", "hparams_seed", "trial_seed", "seed", "train_envs", "test_envs", "auxiliary"}


class Train(Stage[TrainSpec]):
    name = "train"
    Spec = TrainSpec
    records = (layout.RESULTS,)

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        if trial.plan.sweep.variants:  # Post-hoc methods read pixels, whatever the runs do.
            yield PREPARE.job(trial)
        yield from (run.job for run in self.planned_runs(trial))
        yield from trial.inputs.values()

    def planned_runs(self, trial: TrialPlan) -> list[PlannedRun]:
        """They are planned once, and kept in the trial."""
        if trial.runs:
            return trial.runs
        prepare = PREPARE.job(trial)
        for row_plan, draws in trial.draws:
            inputs = [
                FEATURES.jobs(trial, row_plan.algorithm, hparams) if reads_features(hparams) else [prepare]
                for _, hparams in draws
            ]
            trial.inputs |= {job.key: job for jobs in inputs for job in jobs}
            for holdout in trial.plan.holdouts:
                for (draw, hparams), jobs in zip(draws, inputs, strict=True):
                    needs = [job.key for job in jobs]
                    trial.runs.append(self.planned_run(trial, row_plan, holdout, draw, hparams, needs))
        return trial.runs

    def planned_run(
        self,
        trial: TrialPlan,
        row_plan: RowPlan,
        holdout: Holdout,
        draw: int,
        hparams: Hparams,
        needs: list[str],
        seed: int | None = None,
    ) -> PlannedRun:
        plan, sweep, algorithm = trial.plan, trial.plan.sweep, row_plan.algorithm
        if (sampled := domains_per_step(hparams, len(holdout.train_envs))) < len(holdout.train_envs):
            hparams = hparams | {"domains_per_step": sampled}  # An automatic choice, too, shows in the id.
        adapts = sweep.task == "domain_adaptation" and row_plan.kind.uses_unlabeled
        check_run(row_plan, hparams, len(holdout.train_envs) + len(holdout.test_envs) * adapts, trial.trial_seed)
        if seed is None:
            # An algorithm and its SWAD version share a seed, so that they are compared on the same batches.
            key = (plan.dataset.name, algorithm.removesuffix(SWAD_SUFFIX), holdout.test_envs, draw, trial.trial_seed)
            seed = seed_hash(*key, sweep.seed) if sweep.seed else seed_hash(*key)
        keeps_picks = bool(sweep.variants) and not holdout.auxiliary
        keep = "all" if keeps_picks and any(RULES[r].picks_any_step for r in sweep.rules) else sweep.keep_checkpoints
        if holdout.auxiliary:
            keep = "all" if keeps_stand_ins(trial) else "none"
        spec = TrainSpec(
            protocol=row_plan.protocol(hparams),
            algorithm=algorithm,
            revision=row_plan.kind.revision,
            code=row_plan.code,
            weights=plan.weights(hparams["backbone"], hparams["pretrained"]),
            hparams=hparams,
            hparams_seed=draw,
            trial_seed=trial.trial_seed,
            seed=seed,
            **holdout._asdict(),
            score_training_splits=sweep.score_training_splits,
            keep=keep,
            keeps_picks=keeps_picks,
            delta=sweep.variation.delta,
            metric=plan.rule_settings.metric,
        )
        determinants = spec.model_dump(exclude=_NOT_IN_THE_ID, exclude_defaults=True)
        job_id = self.job_id(spec.protocol.key, row_plan.search.without_defaults(hparams), determinants)
        if self.revision == 1:
            job_id = trial.holdings.format_1.run_id(job_id, row_plan, spec)
        row, labels = row_plan.row(hparams, holdout.n_training)
        label = f"{row_plan.label} on {plan.describe(holdout)}, draw {draw}, trial {trial.trial_seed}"
        request = spec.keep + f" {spec.metric}" * (keeps_picks or spec.metric != "accuracy") + " picks" * keeps_picks
        job = self.make_job(job_id, label, spec, trial.data, needs, rows=labels, request=request)
        return PlannedRun(row_plan, row, holdout, hparams, job)

    def run(self, spec: TrainSpec, work: Work) -> None:
        (work.folder / layout.PRUNED).unlink(missing_ok=True)
        stops = [decision.pruned.get(work.job.id) for decision in decisions_among(work.root, work.job.needs)]
        if stops and None not in stops and not (work.folder / layout.DIVERGED).exists():
            write_text(work.folder / layout.PRUNED, f"pruned at step {max(filter(None, stops))}\n")
        else:
            self.advance(spec, work, until=None)

    def advance(self, spec: TrainSpec, work: Work, until: int | None) -> None:
        """Train to the end of step `until`, and leave the records so far and a snapshot to go on from."""
        from oodbench.training.loop import train

        data, backbone = work.data, spec.hparams["backbone"]
        refuse_changed(f"the code of {spec.algorithm}", code_version(algorithm_class(spec.algorithm)), spec.code)
        weights = initial_weights(backbone, spec.hparams["pretrained"], Path(data.dataset.ref.cache_dir))
        refuse_changed(f"the weights of {backbone}", weights, spec.weights)
        write_catalogue(work.root, data.contents)
        config = spec.model_dump(include=_TRACKED) | {"dataset": spec.protocol.dataset}
        run = TrackedRun(work.job.id, work.job.label, work.root.name, work.folder, config)
        train(spec, data, run, work.snapshots(), work.runtime.tracking, until)

    def serves(self, spec: TrainSpec, folder: Path) -> bool:
        """It runs again only if it was pruned, or for predictions or a checkpoint that were not needed before."""
        if (folder / layout.DIVERGED).exists():
            return True
        if (folder / layout.PRUNED).exists():
            return False
        if spec.metric != "accuracy" and not (folder / predictions.FILE_NAME).exists():
            return False
        earlier = job_spec(folder)
        wants_more = KEEP_LEVELS.index(spec.keep) > KEEP_LEVELS.index(earlier.get("keep", "all"))
        wants_others = spec.keeps_picks and spec.metric != earlier.get("metric", "accuracy")
        if not (wants_more or wants_others):
            return True
        stored = None if spec.metric == "accuracy" else predictions.read_predictions(folder)
        steps = spec.kept_steps(read_run(folder).checkpoints, stored)
        return all(layout.checkpoint(folder, step).exists() for step in steps)

    def disk_bytes(self, specs: Sequence[TrainSpec], dataset: Dataset) -> int:
        return sum(run_bytes(spec, dataset) for spec in specs)


TRAIN = Train()
