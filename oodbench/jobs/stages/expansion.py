"""Measuring the variation paper's expansion function for one run."""

from collections.abc import Iterator

from oodbench.core import layout
from oodbench.core.settings import Settings
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import TrialPlan
from oodbench.jobs.stages.base import Stage, Work
from oodbench.results.records import read_run


class ExpansionSpec(Settings):
    """Its one input, the run, says all."""


class Expansion(Stage[ExpansionSpec]):
    name = "expansion"
    Spec = ExpansionSpec
    records = (layout.EXPANSION,)

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        settings = trial.plan.sweep.variation
        for run in trial.runs if settings.expansion else ():
            if not run.holdout.auxiliary:
                # Format 1 measured the held-out splits whatever `samples` said, and its ids did not name them.
                job_id = self.job_id(run.job.id, *["training"] * (settings.samples == "training"))
                yield self.make_job(job_id, run.job.label, ExpansionSpec(), trial.data, [run.job.key])

    def run(self, spec: ExpansionSpec, work: Work) -> None:
        from oodbench.training.expansion import measure_expansion

        (work.folder / layout.EXPANSION).unlink(missing_ok=True)
        run_folder = work.root / work.job.needs[0]
        if not any((run_folder / ending).exists() for ending in (layout.DIVERGED, layout.PRUNED)):
            measure_expansion(read_run(run_folder), work.data, work.folder)


EXPANSION = Expansion()
