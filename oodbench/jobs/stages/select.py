"""Applying one rule to one cell, for the post-hoc methods. The tables call the same rule themselves."""

import logging
from pathlib import Path

from oodbench.core import layout
from oodbench.core.files import read_json, write_json
from oodbench.core.plugins import code_version
from oodbench.core.settings import Settings
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.results.markers import read_marker
from oodbench.results.posthoc import Member, Takes
from oodbench.results.recipes import RuleSettings
from oodbench.results.records import read_run
from oodbench.results.rules import RULES, best_of_each_run, candidates

log = logging.getLogger(__name__)


class SelectSpec(Settings):
    rule: str
    code: str | None = None
    settings: RuleSettings
    target: int | None


class Select(Stage[SelectSpec]):
    name = "select"
    Spec = SelectSpec
    records = (layout.SELECTION,)
    uses_gpu = False
    is_light = True

    def job(self, trial: TrialPlan, cell: Cell, rule: str) -> Job:
        settings = cell.row.rule_settings.model_dump(include={"metric", *RULES[rule].settings})
        code = code_version(RULES[rule].score)
        spec = SelectSpec(rule=rule, code=code, settings=RuleSettings(**settings), target=cell.target)
        needs = cell.runs + cell.auxiliary_runs * RULES[rule].reads_auxiliary_runs
        job_id = self.job_id(spec.model_dump(exclude_defaults=True), needs)
        label = f"{cell.row.label} on {cell.where}, by {rule}"
        return self.make_job(job_id, label, spec, trial.data, needs, needs_all=False)

    def run(self, spec: SelectSpec, work: Work) -> None:
        refuse_changed(f"the code of the {spec.rule} rule", code_version(RULES[spec.rule].score), spec.code)
        root, needs = work.root, work.job.needs
        finished = [key for key in needs if read_marker(root / key)]
        runs = [read_run(root / key) for key in finished if (root / key / layout.RESULTS).stat().st_size]
        ranked = best_of_each_run(candidates(spec.rule, runs, spec.target, spec.settings))
        if missing := [key for key in needs if key not in finished]:
            log.warning("Selected without %d of %d runs, which did not finish", len(missing), len(needs))
        picks = {}
        if ranked:
            picks[spec.rule] = {"run_id": ranked[0].run.id, "step": ranked[0].checkpoint.step, "score": ranked[0].score}
        selection = {"picks": picks, "ranked": [Member.of(candidate) for candidate in ranked], "missing": missing}
        write_json(work.folder / layout.SELECTION, {"format_version": layout.FORMAT_VERSION, **selection})


def selected_models(root: Path, key: str, takes: Takes) -> list[Member]:
    """What a select job picked, the best first. Empty if there is none, or if a checkpoint was not kept."""
    ranked = [Member(*member) for member in read_json(root / key / layout.SELECTION)["ranked"]]
    members = ranked[: 1 if takes == "picked" else None]
    if all(member.checkpoint(root).exists() for member in members):
        return members
    log.warning("The rule picks a checkpoint that was not kept; launch with keep_checkpoints = 'all'")
    return []


SELECT = Select()
