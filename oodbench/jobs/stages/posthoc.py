"""Applying a post-hoc method to the models that one rule selects in one cell."""

from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import Field

from oodbench.core import layout
from oodbench.core.errors import UserError, unknown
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
from oodbench.posthoc.applying import Application, Fold
from oodbench.results.parts import LEAVE_ONE_OUT, Portion, portions, unseen_portion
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
    metric: str = "accuracy"
    options_without: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """By held-out training domain, where the options must differ, as DSI's denoisers do."""

    @property
    def held_out_envs(self) -> list[int]:
        """The training domains that are in turn treated as unseen, to choose a setting."""
        return self.train_envs if LEAVE_ONE_OUT in self.parts else []

    def check_code(self) -> None:
        refuse_changed(f"the code of {self.method}", code_version(METHODS[self.method]), self.code)
        algorithm_code = code_version(algorithm_class(self.algorithm))
        refuse_changed(f"the code of {self.algorithm}", algorithm_code, self.algorithm_code)

    def _portions(self, work: Work) -> dict[str, list[Portion]]:
        """Those for the cell's own models."""
        parts = (part for part in self.parts if part != LEAVE_ONE_OUT)
        return {part: portions(part, work.data, self.protocol, self.train_envs, self.target) for part in parts}

    def folds(self, work: Work) -> list[Fold]:
        """The cell's own models, then those without each held-out domain. Empty if any are missing."""
        takes = METHODS[self.method].takes
        members = selected_models(work.root, self.selection, takes)
        folds = [Fold(members, self.options, self.train_envs, self._portions(work))]
        for env in self.held_out_envs:
            members = selected_models(work.root, self.selection, takes, without=env)
            others = [other for other in self.train_envs if other != env]
            parts = {LEAVE_ONE_OUT: [unseen_portion(work.data, self.protocol, env)]}
            folds.append(Fold(members, self.options_without.get(str(env), self.options), others, parts))
        return folds if all(fold.members for fold in folds) else []


class Posthoc(Stage[PosthocSpec]):
    name = "posthoc"
    Spec = PosthocSpec
    records = (layout.POSTHOC_RESULTS,)

    def plan(self, trial: TrialPlan) -> Iterator[Job]:
        sweep = trial.plan.sweep
        for name, (method, options) in sweep.variants.items():
            if METHODS[method].stage == self.name:
                only, own = _only(trial, name), {key: value for key, value in options.items() if key != "rows"}
                for cell in trial.cells:
                    if not only or cell.row.label in only:
                        yield from self.cell_jobs(trial, cell, name, method, own)

    def cell_jobs(self, trial: TrialPlan, cell: Cell, name: str, method: str, options: dict[str, Any]) -> Iterable[Job]:
        settings = METHODS[method].settings(options, f"posthoc.{name}")
        try:
            for setting in settings:
                METHODS[method].check(setting, cell.row_plan.algorithm, [run.hparams for run in cell.planned])
        except UserError as error:
            hint = f". To leave that row out, list the others under posthoc.{name}.rows" * (len(trial.rows) > 1)
            raise UserError(f"posthoc.{name} cannot apply to {cell.row.label}: {error}{hint}") from None
        row = self.row(trial, cell, name, method, [setting.model_dump(exclude_defaults=True) for setting in settings])
        for rule in trial.plan.sweep.rules:
            yield (select := SELECT.job(trial, cell, rule))
            spec = self.spec(cell, row, options, rule, select, tuned=len(settings) > 1)
            yield self.job(trial, cell, row, spec, [select.key])

    def row(self, trial: TrialPlan, cell: Cell, name: str, method: str, determinants: Any) -> PosthocRow:
        kind, table = METHODS[method], cell.row.table
        corruption = cell.row.recipe.protocol.corruption
        return PosthocRow(
            label=name,
            n_training=table.n_training,
            protocol=table.protocol,
            method=method,
            recipe=digest(
                method, kind.revision, code_version(kind), determinants, *[str(corruption)] * bool(corruption)
            ),
            only=_only(trial, name),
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
            metric=cell.row.rule_settings.metric,
        )

    def job(self, trial: TrialPlan, cell: Cell, row: PosthocRow, spec: PosthocSpec, needs: list[str]) -> Job:
        job_id = self.job_id(row.recipe, spec.parts, needs)
        return self.make_job(job_id, describe(cell, spec), spec, trial.data, needs, rows=as_labels(row))

    def run(self, spec: PosthocSpec, work: Work) -> None:
        spec.check_code()
        kind, models, particulars = METHODS[spec.method], [], dict[str, Any]()
        if folds := spec.folds(work):
            application, members = (
                Application(kind, work.root, work.data, spec.protocol, spec.metric, folds),
                folds[0].members,
            )
            particulars, of_the_model = application.run().describe()
            application.write(work.folder)
            of_the_model |= {"predicted": [portion.name for portion in folds[0].parts["test"]]}
            pick = {"run_id": members[0].run_id, "step": members[0].step, "rules": [spec.rule], "members": members}
            models.append({**pick, **of_the_model, "results": [result.as_json() for result in application.tried]})
        record = {
            "format_version": layout.FORMAT_VERSION,
            "method": spec.method,
            "takes": kind.takes,
            "sees": kind.sees,
            "variant": spec.name,
            "target": spec.target,
            "rules": [spec.rule],
            "metric": spec.metric,
            "rows": list(work.job.rows.values()),
            "classes": list(work.data.contents.classes),
            **particulars,
            "models": models,
        }
        write_json(work.folder / self.records[0], record)


def _only(trial: TrialPlan, name: str) -> list[str]:
    """The rows that a variant is limited to, if any."""
    only, labels = trial.plan.sweep.variants[name][1].get("rows"), [row.label for row in trial.rows]
    if only is None:
        return []
    if not only or not isinstance(only, list):
        raise UserError(f"posthoc.{name}.rows: should be a list of the rows that it applies to")
    for stranger in (label for label in only if label not in labels):
        raise unknown(f"row under posthoc.{name}", stranger, labels)
    return only


def describe(cell: Cell, spec: PosthocSpec) -> str:
    return f"{cell.row.label} with {spec.name} on {cell.where}, by {spec.rule}"


POSTHOC = Posthoc()
