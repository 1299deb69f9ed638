"""Applying one rule to one cell, for the post-hoc methods. The tables call the same rule themselves."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oodbench.core import layout
from oodbench.core.files import read_json, write_json
from oodbench.core.plugins import code_version
from oodbench.core.settings import Settings
from oodbench.jobs.graph import Job
from oodbench.jobs.planning.trial_plan import Cell, TrialPlan
from oodbench.jobs.stages.base import Stage, Work, refuse_changed
from oodbench.results.halving import decisions_among
from oodbench.results.markers import read_marker
from oodbench.results.parts import LEAVE_ONE_OUT
from oodbench.results.posthoc import Member, Takes
from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Run, read_run
from oodbench.results.rules import RULES, Candidate, best_of_each_run, candidates
from oodbench.results.rules.leave_one_out import draw_of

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
        needs = cell.runs + cell.auxiliary_runs * RULES[rule].reads_auxiliary_runs + cell.halving_jobs
        job_id = self.job_id(spec.model_dump(exclude_defaults=True), needs)
        label = f"{cell.row.label} on {cell.where}, by {rule}"
        return self.make_job(job_id, label, spec, trial.data, needs, needs_all=False)

    def run(self, spec: SelectSpec, work: Work) -> None:
        refuse_changed(f"the code of the {spec.rule} rule", code_version(RULES[spec.rule].score), spec.code)
        root = work.root
        decisions = decisions_among(root, (key for key in work.job.needs if read_marker(root / key)))
        barred = {key for decision in decisions for key in decision.barred(spec.rule, spec.target)}
        needs = [key for key in work.job.needs if not key.startswith(f"{layout.HALVING}/") and key not in barred]
        finished = [key for key in needs if read_marker(root / key)]
        runs = [read_run(root / key) for key in finished if (root / key / layout.RESULTS).stat().st_size]
        ranked = best_of_each_run(candidates(spec.rule, runs, spec.target, spec.settings))
        if missing := [key for key in needs if key not in finished]:
            log.warning("Selected without %d of %d runs, which did not finish", len(missing), len(needs))
        picks = {}
        if ranked:
            picks[spec.rule] = {"run_id": ranked[0].run.id, "step": ranked[0].checkpoint.step, "score": ranked[0].score}
        selection: dict[str, Any] = {"picks": picks, "ranked": list(map(Member.of, ranked)), "missing": missing}
        if RULES[spec.rule].reads_auxiliary_runs:
            selection["without"] = _stand_ins(ranked, runs, spec.target)
        write_json(work.folder / layout.SELECTION, {"format_version": layout.FORMAT_VERSION, **selection})


def _stand_ins(ranked: Sequence[Candidate], runs: Sequence[Run], target: int | None) -> dict[int, list[Member]]:
    """By training domain, the same draws and steps of the runs that did without it."""
    found: dict[int, list[Member]] = {}
    for pick in ranked:
        for run in runs:
            if run.slot.auxiliary and draw_of(run) == draw_of(pick.run):
                (env,) = set(run.slot.test_envs) - {target}
                found.setdefault(env, []).append(Member(run.id, pick.checkpoint.step, run.stamp))
    return found


def keeps_stand_ins(trial: TrialPlan) -> bool:
    """Whether some method's settings are chosen with the auxiliary runs' checkpoints."""
    sweep = trial.plan.sweep
    # Format 1's DSI results chose without them, and are reused as they are.
    names = sweep.posthoc if trial.holdings.format_1.has_dsi else sweep.variants
    is_tuned = any(sweep.variants[name][1].get("choose") for name in names)
    return is_tuned and any(RULES[rule].tunes_on == LEAVE_ONE_OUT for rule in sweep.rules)


def selected_models(root: Path, key: str, takes: Takes, without: int | None = None) -> list[Member]:
    """What a select job picked, the best first, or their stand-ins that did without a training domain.

    Empty if there is none, or if a checkpoint was not kept.
    """
    selection = read_json(root / key / layout.SELECTION)
    ranked = selection["ranked"] if without is None else selection.get("without", {}).get(str(without), [])
    members = [Member(*member) for member in ranked[: 1 if takes == "picked" else None]]
    if all(member.checkpoint(root).exists() for member in members):
        return members
    log.warning("The rule picks a checkpoint that was not kept; launch with keep_checkpoints = 'all'")
    return []


SELECT = Select()
