"""A method that cannot apply is refused at planning."""

import pytest
import timm
import torch

from oodbench.core.errors import UserError
from oodbench.jobs.planner import plan_sweep
from oodbench.posthoc.stopwatch import Stopwatch
from oodbench.posthoc.suitability import lacks_any_norm, lacks_batch_norm
from tests.helpers import tiny_sweep

SOUP = {"shared_head": True, "freeze_bn": True}


def planned(images, tmp_path, table, **values):
    return plan_sweep(tiny_sweep(images, tmp_path, posthoc={"mine": table}, **values), read_data=False)


@pytest.mark.parametrize(
    ("table", "values", "message"),
    [
        ({"method": "adabn"}, {"hparams": {"backbone": "mnist_cnn"}}, "needs BatchNorm"),
        ({"method": "tent"}, {"hparams": {"backbone": "digits_cnn"}}, "has none of them"),
        ({"method": "tent", "batch_size": 1}, {}, "batch_size"),
        ({"method": "t3a"}, {"hparams": {"nonlinear_classifier": True}}, "linear classifier"),
        ({"method": "t3a"}, {"algorithms": ["ERM", "MTL"]}, "cannot apply to MTL.*posthoc.mine.rows"),
        ({"method": "t3a", "filter_k": 0}, {}, "filter_k"),
        ({"method": "t3a", "filter_k": 1, "choose": {"filter_k": [5]}}, {}, "both fixed and under choose"),
        ({"method": "t3a", "rows": ["EMR"]}, {}, "ERM"),
        ({"method": "t3a", "rows": "ERM"}, {}, "should be a list"),
        ({"method": "diwa"}, {"hparams": {"freeze_bn": True}}, "shared_head = true"),
        ({"method": "diwa"}, {"hparams": {"shared_head": True}}, "freeze_bn = true"),
        ({"method": "diwa"}, {"hparams": SOUP, "algorithms": ["ARM"]}, "predicts otherwise"),
        (
            {"method": "diwa"},
            {"hparams": SOUP, "rows": {"A": {"grid": {"backbone": ["cnn7", "mnist_cnn"]}}}},
            "backbone",
        ),
        ({"method": "wise_ft"}, {}, "zero_shot"),
    ],
)
def test_it_is_refused(images, tmp_path, table, values, message):
    with pytest.raises(UserError, match=message):
        planned(images, tmp_path, table, **values)


def test_rows_limits_a_method(images, tmp_path):
    plan = planned(images, tmp_path, {"method": "t3a", "rows": ["ERM"]}, algorithms=["ERM", "MTL"])
    assert [job.spec["algorithm"] for job in plan.jobs if job.stage == "posthoc"] == ["ERM"] * 3


@pytest.mark.parametrize(
    "name",
    [
        *("vit_tiny_patch16_224", "vit_small_resnet26d_224", "levit_128s", "convnext_atto", "resnet18"),
        *("vgg11", "vgg11_bn", "nf_regnet_b0"),
    ],
)
def test_a_name_tells_which_norms_timm_builds(name):
    with torch.device("meta"):
        layers = list(timm.create_model(name).modules())
    has_batch_norm = any(isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) for layer in layers)
    has_others = any(isinstance(layer, torch.nn.LayerNorm | torch.nn.GroupNorm) for layer in layers)
    assert (lacks_batch_norm(name), lacks_any_norm(name)) == (not has_batch_norm, not (has_batch_norm or has_others))


def test_the_stopwatch_counts_what_is_charged_and_not_what_is_paused(monkeypatch):
    now, stopwatch = [0.0], Stopwatch()
    monkeypatch.setattr("oodbench.posthoc.stopwatch.clock", lambda: now[0])
    now[0] += 1
    with stopwatch.paused():
        now[0] += 10
        stopwatch.charge(100)
    stopwatch.charge(1000)
    assert stopwatch.read() == 1001
