"""Successive halving: its decisions by hand, and pruned sweeps against whole ones."""

from pathlib import Path

import pytest

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from oodbench.results.collection import Collection, Group
from oodbench.results.halving import halve, rungs
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import RuleSettings
from oodbench.results.records import Checkpoint, Run, Slot
from oodbench.results.rules import best_of_each_run
from tests.helpers import records, run_here, stamps, summary, tiny_sweep
from tests.reports.fake_runs import PROTOCOL

EIGHT_STEPS = Protocol(**PROTOCOL, steps=9)


def decide(curves, starts=None, judges=(("validation", 0),)):
    """A curve is the validation accuracy at each step; the test domain's is its opposite."""
    runs = {}
    for draw, (name, curve) in enumerate(curves.items()):
        checkpoints = [Checkpoint(at, {"env1_out_acc": a, "env0_out_acc": 1 - a}) for at, a in enumerate(curve)]
        slot = Slot((1,), (0,), 0, draw)
        runs[name] = Run(name, Path(), 2, [], "ERM", slot, EIGHT_STEPS, {}, "fp32", False, True, checkpoints)
    starts = dict.fromkeys(curves, 0) | (starts or {})
    return halve(starts, EIGHT_STEPS, judges, RuleSettings(), lambda names, _: [runs[name] for name in names])


def test_the_rungs_of_domainbed_s_schedule():
    assert rungs(Protocol(**PROTOCOL | {"checkpoint_freq": 300}, steps=5001)) == [600, 1200, 2400]
    assert rungs(Protocol(**PROTOCOL | {"checkpoint_freq": 300}, steps=5001, first_checkpoint=900)) == [1200, 2400]


def test_the_worse_half_stops_by_its_records_up_to_each_rung():
    curves = {
        "late bloomer": [0.1, 0.1, 1.0, 1.0, 1.0],
        "slow": [0.1, 0.2, 0.2, 0.2, 0.2],
        "fading": [0.1, 0.7, 0.1, 0.1, 0.1],
        "steady": [0.1, 0.5, 0.6, 0.6, 0.6],
        "rising": [0.1, 0.4, 0.65, 0.8, 0.9],
    }
    assert decide(curves).survivors == {"rising"}
    assert decide(curves).pruned == {"late bloomer": 1, "slow": 1, "steady": 2, "fading": 4}
    assert decide(curves, {"late bloomer": 1}).survivors == {"late bloomer"}
    assert decide(curves, {"slow": 4}).survivors == {"fading", "slow"}
    assert decide(curves, {"slow": 9}) == decide(curves)


def test_only_the_oracle_may_pick_a_draw_that_the_oracle_kept():
    curves = {"good": [0.9] * 5, "middling": [0.5] * 5, "good on the test domain": [0.1] * 5}
    both = decide(curves, judges=[("validation", 0), ("oracle", 0)])
    assert both.survivors == {"good", "good on the test domain"}
    assert both.barred("oracle", 0) == {"good", "middling"}
    assert both.barred("validation", 0) == both.barred("variation", 0) == {"middling", "good on the test domain"}
    assert decide(curves, judges=[("oracle", 0)]).barred("validation", 0) == set(curves)


def test_a_rule_s_figures_do_not_depend_on_the_rules_beside_it(images, tmp_path):
    values = {"test_envs": [0], "n_hparams": 8, "steps": 5, "checkpoint_freq": 1, "prune": "halving"}
    values |= {"posthoc": {"all": {"method": "ensemble"}}, "variation": {"expansion": True}}

    def launched(*rules):
        run_here(tiny_sweep(images, tmp_path, **values, selection=list(rules)))
        (group,) = Collection.read(tmp_path).groups
        members = [member.run_id for member in group.applied(rules[0], "all")[0].members]
        return group, [pick.run.id for pick in best_of_each_run(group.candidates(rules[0]))], members

    by_oracle, *_ = launched("oracle")
    assert by_oracle.pick("validation") is None
    assert "pruned by the test domain's labels" in Report(tmp_path, selection=["validation"]).render("text")
    alone, *draws_alone = launched("validation")
    together, *draws_together = launched("validation", "oracle")
    assert len(together.runs) > len(alone.runs)
    assert draws_together == draws_alone
    assert [run.id for run in Group.pool([together]).contenders("validation")] == [run.id for run in alone.runs]


def test_survivors_are_the_unpruned_runs_and_turning_it_off_finishes_the_rest(images, tmp_path):
    values = {"test_envs": [0], "n_hparams": 4, "steps": 9, "checkpoint_freq": 2, "selection": ["validation"]}
    values |= {"posthoc": {"all": {"method": "ensemble"}}}
    whole, out = tmp_path / "whole", tmp_path / "pruned"
    run_here(tiny_sweep(images, whole, **values))
    run_here(tiny_sweep(images, out, **values, prune="halving"))
    assert "halving 1 done train 1 done, 3 pruned" in summary(out)
    assert sorted(lines[-1]["step"] for lines in records(out).values()) == [2, 2, 4, 8]
    assert all(lines == records(whole)[key][: len(lines)] for key, lines in records(out).items())
    pruned = Report(out)
    assert [(cell["n"], "no run" in cell["notes"] or "unfinished" in cell["notes"]) for cell in pruned.cells()] == [
        (1, False)
    ] * 2
    assert "successive halving" in pruned.tables()[0].caption

    survivor = {path: at for path, at in stamps(out, "*/done").items() if not path.with_name(layout.PRUNED).exists()}
    run_here(tiny_sweep(images, out, **values))
    assert stamps(out, "*/done").items() >= survivor.items()
    assert (records(out), Report(out).render("csv")) == (records(whole), Report(whole).render("csv"))

    run_here(tiny_sweep(images, whole, **values, prune="halving"))
    assert Report(whole).cells() == pruned.cells()


def test_the_leave_one_out_rule_is_refused(images, tmp_path):
    with pytest.raises(UserError, match="prune does not go with the leave_one_out rule"):
        plan_sweep(tiny_sweep(images, tmp_path, prune="halving", selection=["leave_one_out"]))
