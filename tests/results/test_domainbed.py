"""DomainBed's folders as they really are: restarted, old, or from a fork."""

import json

import pytest

from oodbench.core.errors import UserError
from oodbench.reports import Report

ARGS = {"dataset": "Toy", "algorithm": "ERM", "test_envs": [0], "hparams_seed": 0, "trial_seed": 0}
TODAY = {"task": "domain_generalization", "uda_holdout_fraction": 0}


def attempt(evaluated, test, hparams=(), **args):
    """Validation accuracy rises with the step, and the test accuracy is as given."""
    return [
        {f"env{env}_{part}_acc": step / 9999 if env else test for env in range(3) for part in ("in", "out")}
        | {"step": step, "args": ARGS | args, "hparams": {"lr": 1e-3, "data_augmentation": True, **dict(hparams)}}
        for step in evaluated
    ]


def write(folder, records, tail=""):
    folder.mkdir()
    (folder / "results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + tail)
    (folder / "done").write_text("done")


def means(root):
    return [cell["mean"] for cell in Report(root, ["validation"]).cells()]


@pytest.mark.parametrize("steps", [None, 601])
@pytest.mark.parametrize(
    ("attempts", "tail", "mean"),
    [
        ([([0, 300, 600], 0.7), ([0], 0.1)], "", 70),
        ([([0, 300, 600], 0.7), ([0, 300], 0.1)], '{"step": 6', 70),
        ([([0, 300], 0.1), ([0, 300, 600], 0.7)], "", 70),
        ([([0, 300, 600], 0.1), ([0, 300, 600], 0.7), ([0], 0.2)], "", 70),
    ],
)
def test_of_a_restarted_run_the_last_whole_attempt_counts(attempts, tail, mean, steps, tmp_path):
    records = [r for at, own in enumerate(attempts) for r in attempt(*own, steps=steps, data_dir=f"/node{at}", **TODAY)]
    write(tmp_path / "run", records, tail)
    assert means(tmp_path) == [mean]


def test_old_versions_stop_at_the_last_checkpoint_and_share_a_table_with_newer_ones(tmp_path):
    write(tmp_path / "old", attempt([0, 300, 600], 0.6, steps=801))
    newer = {"nonlinear_classifier": False, "freeze_bn": True}
    write(tmp_path / "new", attempt([0, 300, 600, 800], 0.8, newer, steps=801, trial_seed=1, **TODAY))
    write(tmp_path / "cut", attempt([0, 300, 600], 0.0, newer, steps=801, trial_seed=2, **TODAY))
    (cell,) = Report(tmp_path, ["validation"]).cells()
    assert (cell["n"], cell["mean"], "unfinished" in cell["notes"]) == (2, 70, True)


def test_sweeps_with_other_fixed_hyperparameters_never_share_a_cell(tmp_path):
    for name, test, stated in [("a", 0.6, None), ("b", 0.8, '{"lr": 0.1}')]:
        write(tmp_path / name, [r | {"args": r["args"] | {"hparams": stated}} for r in attempt([0], test)])
    assert sorted(means(tmp_path)) == [60, 80]


@pytest.mark.parametrize(
    ("args", "message"),
    [({"real_test_envs": [0], "test_envs": [[0], [1]]}, "SWAD's code"), ({"test_envs": [5]}, "has no env5_in_acc")],
)
def test_a_fork_s_format_is_named(args, message, tmp_path):
    write(tmp_path / "run", attempt([0], 0.5, **args))
    with pytest.raises(UserError, match=message):
        Report(tmp_path)
