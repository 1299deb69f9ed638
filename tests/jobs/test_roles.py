"""Training, validation and test domains: what each split plans, and what each rule may read."""

import shutil

import pytest

from oodbench.core.errors import UserError
from oodbench.jobs import read_sweep
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.single_run import train_one
from oodbench.reports import Report
from oodbench.results.records import read_run
from tests.helpers import EXACT, run_here, tiny_sweep, write_images

RULES = ["validation", "variation", "leave_one_out", "validation_domain", "oracle"]


def holdouts(**values):
    jobs = plan_sweep(read_sweep(datasets=["DomainNet"], n_hparams=1, n_trials=1, **values), read_data=False).jobs
    return [(job.spec["train_envs"], job.spec["test_envs"]) for job in jobs if job.stage == "train"]


def test_each_split_s_runs():
    assert holdouts(split="fixed", test_envs=[0, 5], validation_envs=[1]) == [([2, 3, 4], [0, 5])]
    assert holdouts(split="fixed", train_envs=[3, 2], test_envs=["clipart"]) == [([2, 3], [0])]
    assert holdouts(split="all") == [([0, 1, 2, 3, 4, 5], [])]
    assert holdouts(split="all", validation_envs=[0, 1]) == [([2, 3, 4, 5], [])]
    assert holdouts(validation_envs=[0, 1, 2]) == [([4, 5], [3]), ([3, 5], [4]), ([3, 4], [5])]
    assert holdouts(split="single_source", train_envs=[0], validation_envs=[1, 2, 3]) == [([0], [4, 5])]
    fixed = {"split": "fixed", "train_envs": [2, 3], "test_envs": [0], "selection": ["leave_one_out"]}
    assert holdouts(**fixed) == [([2, 3], [0]), ([3], [0, 2]), ([2], [0, 3])]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"split": "fixed"}, "needs test_envs"),
        ({"split": "fixed", "train_envs": [0, 1], "test_envs": [1]}, "infograph is in both"),
        ({"test_envs": [1], "validation_envs": [1]}, "infograph is a validation domain"),
        ({"split": "all", "test_envs": [1]}, "has no test domain"),
        ({"split": "all", "selection": ["oracle"]}, "needs a test domain"),
        ({"selection": ["validation_domain"]}, "needs validation_envs"),
        ({"split": "fixed", "test_envs": [0, 1, 2], "validation_envs": [3, 4, 5]}, "no domain to train on"),
        ({"task": "domain_adaptation"}, "set uda_holdout_fraction"),
    ],
)
def test_contradictory_roles_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        holdouts(**values)


@pytest.mark.parametrize(("test_envs", "trained_on"), [([], (0, 1, 2)), ([0, 2], (1,))])
def test_the_train_command_holds_out_only_what_it_is_told_to(test_envs, trained_on, images, tmp_path):
    assert train_one(tiny_sweep(images, tmp_path, test_envs=test_envs, steps=1), 0, 0, 0) == "done"
    assert read_run(tmp_path).slot[:2] == (trained_on, tuple(test_envs))


def test_a_rule_s_scores_and_choices_depend_only_on_what_it_may_read(tmp_path):
    def seen_by_each_rule(name, replaced=None):
        """`replaced` gets other pixels, other labels and another size."""
        root = write_images(tmp_path / name / "toy", ["a", "b", "test", "valid"], count=15)
        if replaced:
            shutil.rmtree(root / replaced)
            write_images(root, [replaced], ["dog", "cat"], count=22, seed=9)
            write_images(root, [replaced], ["dog"], count=35, seed=10)
        roles = {"split": "fixed", "test_envs": ["test"], "validation_envs": ["valid"]}
        dsi = {"near": EXACT["exact"] | {"sampler": {"steps": 1}, "choose": {"threshold": [0.0, 1.0]}}}
        out = tmp_path / name / "out"
        run_here(tiny_sweep(root, out, **roles, n_hparams=2, selection=RULES, variation={"delta": 0.0}, dsi=dsi))
        (group,) = Report(out).collection.groups
        seen = {}
        for rule in RULES:
            scores = sorted((c.run.slot.hparams_seed, c.checkpoint.step, c.score) for c in group.candidates(rule))
            applied, chosen = group.applied(rule, "near")
            tuned = [{part: own.accuracy for part, own in t.parts.items() if part != "test"} for t in applied.tried]
            seen[rule] = (scores, chosen.setting, tuned)
        return seen

    original = seen_by_each_rule("original")
    for replaced, reader in [("test", "oracle"), ("valid", "validation_domain")]:
        changed = seen_by_each_rule(replaced, replaced)
        assert [rule for rule in RULES if changed[rule] != original[rule]] == [reader]
