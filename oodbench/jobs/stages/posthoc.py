"""Applying a post-hoc method to the models that one rule selects in one cell."""

from collections.abc import Iterable, Iterator
from typing import Any

from oodbench.core import layout
from oodbench.core.files import write_json
from oodbench.core.hashing import digest
from oodbench.core.plugins import code_version
from oodbench.core.settings import Settings
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.row_plan import as_labels
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.jobs.stages.select import SELECT, selected_models
from oodbench.posthoc import METHODS
from oodbench.posthoc.applying import apply
from oodbench.results.parts import Portion, portions
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import PosthocRow
from oodbench.results.rules import RULES
from oodbench.training.spec import algorithm_class


class PosthocSpec(Settings):
    name: str
    method: str
    code: str | None
    options: dict[str, Any]
    """The rest of the method's table."""
    algorithm: str
    algorithm_code: str | None
    protocol: Protocol
    train_envs: list[int]
    target: int | None
    rule: str
    selection: str
    """The key of the select job."""
    parts: list[str]
    """The test images, and where there are settings to choose among, those that the rule may tune on."""

    def check_code(self) -> None:
        refuse_changed(f"the code of {self.method}", code_version(METHODS[self.method]), self.code)
        algorithm_code = code_version(algorithm_class(self.algorithm))
        refuse_changed(f"the code of {self.algorithm}", algorithm_code, self.algorithm_code)

    def portions(self, work: Work) -> dict[str, list[Portion]]:
        return {part: portions(part, work.data, self.protocol, self.train_envs, self.target) for part in self.parts}


class Posthoc(Stage[PosthocSpec]):
    name = "posthoc"
    Spec = PosthocSpec
    records = (layout.POSTHOC_RESULTS,)

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        sweep = trial.plan.sweep
        for name, (method, options) in sweep.variants.items():
            if METHODS[method].stage == self.name:
                for cell in trial.cells:
                    yield from self.cell_jobs(trial, cell, name, method, options)

    def cell_jobs(self, trial: TrialPlan, cell: Cell, name: str, method: str, options: dict[str, Any]) -> Iterable[Job]:
        settings = METHODS[method].settings(options, f"posthoc.{name}")
        for setting in settings:
            METHODS[method].check(setting, cell.row_plan.algorithm, [run.hparams for run in cell.planned])
        row = self.row(trial, cell, name, method, [setting.model_dump(exclude_defaults=True) for setting in settings])
        for rule in trial.plan.sweep.rules:
            yield (select := SELECT.job(trial, cell, rule))
            spec = self.spec(cell, row, options, rule, select, tuned=len(settings) > 1)
            yield self.job(trial, cell, row, spec, [select.key])

    def row(self, trial: TrialPlan, cell: Cell, name: str, method: str, determinants: Any) -> PosthocRow:
        kind, table = METHODS[method], cell.row.table
        return PosthocRow(
            label=name,
            n_training=table.n_training,
            protocol=table.protocol,
            method=method,
            recipe=digest(method, kind.revision, code_version(kind), determinants),
            rules=trial.plan.sweep.rules,
        )

    def spec(
        self, cell: Cell, row: PosthocRow, options: dict[str, Any], rule: str, select: Job, tuned: bool
    ) -> PosthocSpec:
        return PosthocSpec(
            name=row.label,
            method=row.method,
            code=code_version(METHODS[row.method]),
            options=options,
            algorithm=cell.row_plan.algorithm,
            algorithm_code=cell.row_plan.code,
            protocol=cell.row.recipe.protocol,
            train_envs=cell.holdout.train_envs,
            target=cell.target,
            rule=rule,
            selection=select.key,
            parts=["test", *[RULES[rule].tunes_on] * tuned],
        )

    def job(self, trial: TrialPlan, cell: Cell, row: PosthocRow, spec: PosthocSpec, needs: list[str]) -> Job:
        job_id = self.job_id(row.recipe, spec.parts, needs)
        return self.make_job(job_id, describe(cell, spec), spec, trial.data, needs, rows=as_labels(row))

    def run(self, spec: PosthocSpec, work: Work) -> None:
        spec.check_code()
        kind, models, particulars = METHODS[spec.method], [], dict[str, Any]()
        if members := selected_models(work.root, spec.selection, kind.takes):
            method = kind(work.root, members, spec.options)
            tried = apply(method, kind.settings(spec.options), work.data, spec.portions(work))
            particulars, of_the_model = method.describe()
            pick = {"run_id": members[0].run_id, "step": members[0].step, "rules": [spec.rule], "members": members}
            models.append({**pick, **of_the_model, "results": [result.as_json() for result in tried]})
        record = {
            "format_version": layout.FORMAT_VERSION,
            "method": spec.method,
            "takes": kind.takes,
            "sees": kind.sees,
            "variant": spec.name,
            "target": spec.target,
            "rules": [spec.rule],
            "rows": list(work.job.rows.values()),
            "classes": list(work.data.contents.classes),
            **particulars,
            "models": models,
        }
        write_json(work.folder / self.records[0], record)


def describe(cell: Cell, spec: PosthocSpec) -> str:
    return f"{cell.row.label} with {spec.name} on {cell.where}, by {spec.rule}"


POSTHOC = Posthoc()
