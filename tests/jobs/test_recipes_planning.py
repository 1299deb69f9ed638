"""Tuning modes and zero-shot rows, from the sweep file to the records."""

import sys

import pytest
from safetensors.torch import load_file

from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.erm import ERM
from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from tests.helpers import TINY, records, run_here, tiny_sweep, write_images
from tests.networks.tiny_clip import save_clip


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return {"backbone": save_clip(tmp_path_factory.mktemp("clip")), "pretrained": True}


def train_jobs(sweep):
    return [job for job in plan_sweep(sweep).jobs if job.stage == "train"]


def test_each_point_of_a_grid_over_tuning_draws_its_own_rates(images, tmp_path):
    def runs(**values):
        sweep = tiny_sweep(images, tmp_path, algorithms=["DANN"], n_hparams=6, test_envs=[0], **values)
        hparams = {name: value for name, value in sweep.hparams.items() if name != "lr"}
        return [job.spec["hparams"] for job in train_jobs(sweep.model_copy(update={"hparams": hparams}))]

    both = runs(grid={"tuning": ["full", "adapter"]})
    assert both == [run for pair in zip(runs(), runs(hparams={"tuning": "adapter"}), strict=True) for run in pair]
    assert [(run["lr"], run["lr_g"]) for run in both[:2]] == [(5e-5, 5e-5), (1e-3, 1e-3)]
    assert all(1e-4 <= run["lr_g"] <= 10**-2.5 for run in both[1::2])


def test_zero_shot_has_one_draw_and_one_record_in_the_sweep_s_table(images, clip, tmp_path):
    sweep = tiny_sweep(images, tmp_path, algorithms=["ERM", "ZeroShot"], hparams=clip, n_hparams=2, test_envs=[0])
    plan = run_here(sweep)
    assert {key[::2]: len(lines) for key, lines in records(tmp_path).items()} == {
        ("ERM", 0): 3,
        ("ERM", 1): 3,
        ("ZeroShot", 0): 1,
    }
    rows = [row for job in plan.jobs if job.stage == "train" for row in job.rows.values()]
    assert all(row["recipe"]["protocol"] == rows[0]["recipe"]["protocol"] for row in rows)


@pytest.mark.parametrize("shared", [False, True])
def test_a_shared_head_is_the_same_in_every_draw_of_a_trial(shared, images, tmp_path):
    hparams = {"tuning": "adapter", "lr": 0.0, "shared_head": shared}
    values = {"n_trials": 2, "steps": 1, "test_envs": [0], "grid": {"adapter_reduction": [2, 4]}}
    run_here(tiny_sweep(images, tmp_path, hparams=hparams, **values))
    heads = {str(load_file(path)["weights/classifier.bias"]) for path in tmp_path.glob("*/step0.safetensors")}
    assert len(heads) == (2 if shared else 4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"algorithms": ["CORAL"], "hparams": {"tuning": "head"}}, "CORAL shapes the features"),
        ({"algorithms": ["ZeroShot"]}, "needs a pretrained backbone with a text tower"),
        ({"algorithms": ["ZeroShot+SWAD"]}, "nothing for SWAD"),
        ({"rows": {"Z": {"algorithm": "ZeroShot", "hparams": {"tuning": "lora"}}}}, "always has tuning"),
        ({"hparams": {"tuning": "lp_ft", "probe_steps": TINY["steps"]}}, "never fine-tune"),
        ({"hparams": {"tuning": "head", "layer_decay": 0.5}}, "would do nothing"),
        ({"hparams": {"backbone": "open_clip:ViT-B-32"}}, "neither a folder nor a hub repository"),
    ],
)
def test_what_could_not_work_is_refused_at_planning(values, message, images, tmp_path):
    with pytest.raises(UserError, match=message):
        plan_sweep(tiny_sweep(images, tmp_path, **values))


def test_numbered_classes_and_a_missing_extra_are_named_at_planning(clip, tmp_path, monkeypatch):
    images = write_images(tmp_path / "data", classes=("0", "1"), count=3)
    with pytest.raises(UserError, match="class_names"):
        plan_sweep(tiny_sweep(images, tmp_path, algorithms=["ZeroShot"], hparams=clip))
    monkeypatch.setitem(sys.modules, "open_clip", None)
    with pytest.raises(UserError, match="needs oodbench's clip extra"):
        plan_sweep(tiny_sweep(images, tmp_path, hparams={"backbone": "open_clip:some/model"}), read_data=False)


def test_a_plug_in_s_penalty_on_fixed_features_is_found_by_trying_it(images, tmp_path):
    def planned(penalty, tuning):
        def objective(self, batch):
            features, logits = self.forward(batch.x)
            loss = self.label_loss(logits, batch.y) + self.annealed(100, 0, 1) * penalty(batch.x, features, logits)
            return loss, {"loss": loss}

        kind = type("Mine", (ERM,), {"objective": objective})
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(ALGORITHMS._entries, "Mine", kind)
            return train_jobs(tiny_sweep(images, tmp_path, algorithms=["Mine"], hparams={"tuning": tuning}))

    assert planned(lambda x, features, logits: logits.var(), "head")
    assert planned(lambda x, features, logits: features.var(), "adapter")
    with pytest.raises(UserError, match="Mine shapes the features"):
        planned(lambda x, features, logits: features.var(), "head")
    with pytest.raises(UserError, match="Mine failed on embeddings"):
        planned(lambda x, features, logits: x.flip(3).sum(), "adapter")
