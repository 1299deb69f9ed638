"""Training one cell's draws side by side, and stopping the weakest early. The train jobs then finish the survivors."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from oodbench.compute import interruption
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import write_json
from oodbench.core.plugins import code_version
from oodbench.core.settings import Settings
from oodbench.jobs import store
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import PlannedRun, TrialPlan
from oodbench.jobs.stages.base import Stage, Work
from oodbench.jobs.stages.train import TRAIN
from oodbench.results.halving import halve
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Damaged, RuleSettings
from oodbench.results.records import Run, read_run
from oodbench.results.rules import RULES
from oodbench.training.spec import SWAD_SUFFIX


class HalvingSpec(Settings):
    runs: list[dict[str, Any]]
    """The train jobs."""
    penalty_starts: dict[str, int]
    rules: list[str]
    settings: RuleSettings
    targets: list[int]
    protocol: Protocol


class Halving(Stage[HalvingSpec]):
    name = layout.HALVING
    Spec = HalvingSpec
    records = (layout.PRUNING,)
    fills_a_cache = True  # A survivor is the same run as without pruning, so nothing is made from this job.

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        if not trial.plan.sweep.prune:
            return
        if unable := [rule for rule in trial.plan.sweep.rules if RULES[rule].reads_auxiliary_runs]:
            raise UserError(f"prune does not go with the {unable[0]} rule, whose scores need every draw's other runs")
        cells: dict[tuple[str, str], list[int]] = defaultdict(list)
        for position, run in enumerate(TRAIN.planned_runs(trial)):
            cells[run.row.key, str(run.holdout)].append(position)
        for positions in cells.values():
            job = self._job(trial, [trial.runs[position] for position in positions])
            for position in positions:
                own = trial.runs[position].job
                waiting = replace(own, needs=[*own.needs, job.key], request=f"{own.request} {job.key}")
                trial.runs[position] = trial.runs[position]._replace(job=waiting)
            yield job

    def _job(self, trial: TrialPlan, runs: list[PlannedRun]) -> Job:
        row_plan, row, holdout, hparams, first = runs[0]
        protocol, rules = row_plan.protocol(hparams), sorted(trial.plan.sweep.rules)
        # A SWAD run has no record before its end, so none of its draws is judged.
        unjudged = (protocol.steps or 1) - 1 if row_plan.algorithm.endswith(SWAD_SUFFIX) else 0
        spec = HalvingSpec(
            runs=[vars(run.job) for run in runs],
            penalty_starts={run.job.id: unjudged or row_plan.kind.penalty_start(run.hparams) for run in runs},
            rules=rules,
            settings=row.rule_settings,
            targets=holdout.test_envs,
            protocol=protocol,
        )
        codes = [code_version(RULES[rule].score) for rule in rules]
        job_id = self.job_id(spec.penalty_starts, rules, codes, row.rule_settings.model_dump(exclude_defaults=True))
        label = f"{row.label} on {trial.plan.describe(holdout)}, trial {trial.trial_seed}"
        needs = list(dict.fromkeys(key for run in runs for key in run.job.needs))
        return self.make_job(job_id, label, spec, trial.data, needs, rows=first.rows)

    def run(self, spec: HalvingSpec, work: Work) -> None:
        jobs = {values["id"]: Job(**values) for values in spec.runs}

        def trained_to(run_ids: Collection[str], step: int) -> list[Run]:
            runs = []
            for job in map(jobs.__getitem__, run_ids):
                interruption.check()
                _advance(job, work, step)
                with suppress(Damaged):  # It diverged before its first record.
                    runs.append(read_run(work.root / job.key))
            return runs

        targets: list[int | None] = [*spec.targets] or [None]
        judges = [(rule, target) for rule in spec.rules for target in targets]
        decision = halve(spec.penalty_starts, spec.protocol, judges, spec.settings, trained_to)
        write_json(work.folder / layout.PRUNING, {"format_version": layout.FORMAT_VERSION, **decision._asdict()})


def _advance(job: Job, parent: Work, step: int) -> None:
    work = Work(job, parent.root, parent.root / job.key, parent.runtime)
    work.data = parent.data
    work.folder.mkdir(parents=True, exist_ok=True)
    with store.job_lock(work.folder):
        if store.finished_state(work.folder) != "done" and not (work.folder / layout.DIVERGED).exists():
            store.add_files(work.folder, job.rows)
            TRAIN.advance(TRAIN.Spec.parse(job.spec), work, until=step)


HALVING = Halving()
