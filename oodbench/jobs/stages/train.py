"""Training one classifier."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from oodbench.core import layout
from oodbench.core.hashing import seed_hash
from oodbench.core.plugins import code_version
from oodbench.datasets import Dataset
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.holdouts import Holdout
from oodbench.jobs.planning.row_plan import RowPlan
from oodbench.jobs.planning.trial_plan import PlannedRun, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.jobs.stages.prepare import PREPARE
from oodbench.networks import PARAMETER_COUNTS
from oodbench.networks.weights import initial_weights
from oodbench.results.imported import job_spec
from oodbench.results.records import read_run
from oodbench.results.rules import RULES
from oodbench.training.spec import KEEP_LEVELS, SWAD_SUFFIX, TrainSpec, algorithm_class

_SELECTABLE_CHECKPOINTS = 4
"""Typical: the last one, and three on the Pareto front."""
_NOT_IN_THE_ID = {"protocol", "hparams", "keep", "keeps_picks", "delta", "metric"}
"""The first two enter it in a shorter form. The others decide what is kept and shown, not what is trained."""


class Train(Stage[TrainSpec]):
    name = "train"
    Spec = TrainSpec
    records = (layout.RESULTS,)

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        yield (prepare := PREPARE.job(trial))
        for row_plan, draws in trial.draws:
            for holdout in trial.plan.holdouts:
                for draw, hparams in draws:
                    trial.runs.append(run := self.planned_run(trial, row_plan, holdout, draw, hparams, [prepare.key]))
                    yield run.job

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
        row_plan.kind.check(hparams, len(holdout.train_envs))
        if seed is None:
            # An algorithm and its SWAD version share a seed, so that they are compared on the same batches.
            key = (plan.dataset.name, algorithm.removesuffix(SWAD_SUFFIX), holdout.test_envs, draw, trial.trial_seed)
            seed = seed_hash(*key, sweep.seed) if sweep.seed else seed_hash(*key)
        keeps_picks = bool(sweep.variants) and not holdout.auxiliary
        keep = "all" if keeps_picks and any(RULES[r].picks_any_step for r in sweep.rules) else sweep.keep_checkpoints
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
            keep="none" if holdout.auxiliary else keep,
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
        request = spec.keep + f" {spec.metric}" * keeps_picks
        job = self.make_job(job_id, label, spec, trial.data, needs, rows=labels, request=request)
        return PlannedRun(row_plan, row, holdout, hparams, job)

    def run(self, spec: TrainSpec, work: Work) -> None:
        from oodbench.training.loop import train

        data, backbone = work.data, spec.hparams["backbone"]
        refuse_changed(f"the code of {spec.algorithm}", code_version(algorithm_class(spec.algorithm)), spec.code)
        weights = initial_weights(backbone, spec.hparams["pretrained"], Path(data.dataset.ref.cache_dir))
        refuse_changed(f"the weights of {backbone}", weights, spec.weights)
        train(spec, data, work.folder, work.job.id, work.snapshots())

    def serves(self, spec: TrainSpec, folder: Path) -> bool:
        """It is trained again only for a checkpoint that is wanted now and was not before."""
        earlier = job_spec(folder)
        wants_more = KEEP_LEVELS.index(spec.keep) > KEEP_LEVELS.index(earlier.get("keep", "all"))
        wants_others = spec.keeps_picks and spec.metric != earlier.get("metric", "accuracy")
        if not (wants_more or wants_others) or (folder / layout.DIVERGED).exists():
            return True
        return all(layout.checkpoint(folder, step).exists() for step in spec.kept_steps(read_run(folder).checkpoints))

    def disk_bytes(self, specs: Sequence[TrainSpec], dataset: Dataset) -> int:
        return sum(map(_checkpoint_bytes, specs))


def _checkpoint_bytes(spec: TrainSpec) -> int:
    recorded = 2 + (spec.protocol.steps or 0) // (spec.protocol.checkpoint_freq or 1)
    kept = {"none": 0, "selectable": min(recorded, _SELECTABLE_CHECKPOINTS), "all": recorded}[spec.keep]
    return 4 * kept * PARAMETER_COUNTS.get(spec.hparams["backbone"], PARAMETER_COUNTS["resnet50.tv_in1k"])


TRAIN = Train()
