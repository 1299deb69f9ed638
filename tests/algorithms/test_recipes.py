"""Every algorithm either honours a shared setting or is refused at planning."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from timm.optim import get_optimizer_info
from torch import nn

from oodbench.algorithms import ALGORITHMS, Algorithm, penalties
from oodbench.algorithms.erm import ERM
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
from oodbench.datasets.shared_hparams import ADAM_LIKE, OPTIMIZERS
from oodbench.hparams import Hparam
from oodbench.networks import PROTOCOL_BACKBONES, frozen, small
from oodbench.training.models import Blueprint
from tests.algorithms.toy import BUILT_IN, toy_batch, toy_hparams

STEPS, SIZE, CLASSES = 4, 4, ["red", "green", "blue"]
WIDTHS = (4, 4, 32)
SETTINGS = {
    "optimizer": {"optimizer": "adamax"},
    "schedule": {"lr_schedule": "cosine"},
    "warm-up": {"warmup_steps": 3},
    "layer decay": {"layer_decay": 0.5},
    "clipping": {"grad_clip": 1e-9},
    "smoothing": {"label_smoothing": 0.3},
    "lp_ft": {"tuning": "lp_ft", "probe_steps": 2},
    "lora": {"tuning": "lora"},
}
PENALTY_WEIGHTS = {
    **dict.fromkeys(["CORAL", "MMD", "CausIRL_CORAL", "CausIRL_MMD"], "mmd_gamma"),
    **{"DANN": "lambda", "CDANN": "lambda", "CAD": "lmbda", "CondCAD": "lmbda", "IB_ERM": "ib_lambda"},
    **{"IB_IRM": "ib_lambda", "SagNet": "sag_w_adv", "URM": "urm_adv_lambda", "ADRMX": "cnt_lambda"},
    "Transfer": "t_lambda",
}


def values_for(name, **fixed):
    if name == "ADRMX":  # Otherwise its network takes one step, in which Adam and Adamax differ only by rounding.
        fixed = {"d_steps_per_g_step": 1, **fixed}
    return toy_hparams(name, at_once=True, batch_size=SIZE, **{"backbone": "mnist_cnn", **fixed})


def built(name, values, n_unlabeled=0):
    ALGORITHMS[name].check(values, 3)
    torch.manual_seed(0)
    return Blueprint(name, values, CLASSES, 3, 3, 8, "fp32").build(STEPS, n_unlabeled)


def stepped(algorithm, steps=STEPS, change=lambda batch: batch):
    for step in range(algorithm.step, algorithm.step + steps):
        torch.manual_seed(step)
        algorithm.update(change(toy_batch(step, size=SIZE, side=8)))
    return algorithm


@torch.no_grad()
def logits_of(algorithm):
    with algorithm.evaluating():
        logits = algorithm.infer(toy_batch(99, size=2).x)[1]
    assert logits.isfinite().all()
    return logits


@cache
def outcome(name, **fixed):
    """Logits after a few steps, or None where the pair is refused."""
    values = values_for(name, **fixed)
    try:
        ALGORITHMS[name].check(values, 3)
    except UserError as error:
        assert name in str(error)
        return None
    return logits_of(stepped(built(name, values)))


@pytest.fixture(autouse=True)
def tiny_backbone(monkeypatch):
    def create(channels):
        stages = [nn.Sequential(nn.Conv2d(*pair, 3, 2, 1), nn.Tanh()) for pair in pairwise((channels, *WIDTHS))]
        return small._StagedCNN(stages, WIDTHS)

    monkeypatch.setattr(small, "mnist_cnn", create)
    monkeypatch.setitem(PROTOCOL_BACKBONES, "mnist_cnn", (WIDTHS[-1], 0))
    monkeypatch.setattr(frozen, "_streamlined", cache(frozen._streamlined.__wrapped__))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_setting_changes_the_result_or_is_refused(name):
    refused = set()
    for label, fixed in SETTINGS.items():
        if (logits := outcome(name, **fixed)) is None:
            refused.add(label)
        else:
            assert not torch.allclose(logits, outcome(name), rtol=0, atol=1e-6), label
    expected = dict.fromkeys(["IRM", "IB_IRM", "Fishr", "TRM"], frozenset(["smoothing"]))
    expected |= {"MLDG": {"optimizer", "layer decay", "lp_ft"}, "ERMPlusPlus": {"lp_ft"}}
    assert refused == expected.get(name, set())


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"ERM"}))
def test_on_a_frozen_backbone_an_algorithm_is_not_erm_or_is_refused(name):
    for tuning in ("head", "adapter"):
        if (logits := outcome(name, tuning=tuning)) is not None:
            assert not torch.equal(logits, outcome("ERM", tuning=tuning))
            if name in PENALTY_WEIGHTS:
                assert not torch.equal(logits, outcome(name, tuning=tuning, **{PENALTY_WEIGHTS[name]: 0}))
    assert (logits is None) == (name in ("ARM", "MIRO", "MixStyle", "Mixup"))


@pytest.mark.parametrize("name", BUILT_IN)
def test_unlabelled_images_count_exactly_where_the_class_says_so(name):
    def with_unlabeled(batch):
        return replace(batch, unlabeled=batch.x[: 2 * SIZE].flip(1))

    def without(batch):
        return replace(batch, unlabeled=batch.x[: 2 * SIZE])

    first, second = (logits_of(stepped(built(name, values_for(name), 2), change=c)) for c in (with_unlabeled, without))
    assert (not torch.equal(first, second)) == ALGORITHMS[name].uses_unlabeled == (name in ("CORAL", "MMD", "DANN"))


def test_coral_counts_an_unlabelled_domain_as_one_more():
    algorithm, batch = built("CORAL", values_for("CORAL"), 1), toy_batch(0, size=SIZE)
    features, logits = algorithm.forward(batch.x)
    labelled = replace(batch, x=batch.x[:8], y=batch.y[:8], n_domains=2, unlabeled=batch.x[8:])
    expected = {
        "loss": F.cross_entropy(logits[:8], batch.y[:8]),
        "penalty": penalties.coral(features, batch.domains, 3),
    }
    torch.testing.assert_close(algorithm.objective(labelled)[1], expected)


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"TRM"}))
def test_a_step_on_some_domains_leaves_the_others_state_alone(name):
    def two_of_three(batch):
        return replace(batch, x=batch.x[:8], y=batch.y[:8], n_domains=2, domain_ids=torch.tensor([0, 2]))

    algorithm = stepped(built(name, values_for(name, domains_per_step=2)), change=two_of_three)
    logits_of(algorithm)
    for state in algorithm.attributes(torch.Tensor).values():
        assert state.argmin() == 1 if name == "GroupDRO" else state.flatten(1).any(dim=1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_whole_recipe_resumes_exactly_across_a_restart_of_the_optimiser(optimizer, tmp_path):
    recipe = {key: value for label in list(SETTINGS)[1:-1] for key, value in SETTINGS[label].items()}
    recipe |= {"optimizer": optimizer, "probe_steps": 1, "warmup_steps": 2, "grad_clip": 0.1, "weight_decay": 0.1}
    values = values_for("VREx", **recipe)
    original = stepped(built("VREx", values), 2)
    save_tree(tmp_path / "state", original.state_dict())
    (resumed := built("VREx", values)).load_state_dict(load_tree(tmp_path / "state"))
    before = logits_of(original)
    assert torch.equal(logits_of(stepped(resumed, 2)), logits_of(stepped(original, 2)))
    assert not torch.equal(before, logits_of(original))
    assert not original.replayable
    assert (get_optimizer_info(optimizer).has_betas and get_optimizer_info(optimizer).num_betas == 2) == (
        optimizer in ADAM_LIKE
    )


def test_a_recipe_equals_a_plain_torch_loop():
    recipe = {"optimizer": "adamw", "weight_decay": 0.1, "layer_decay": 0.5, "grad_clip": 0.05, "label_smoothing": 0.1}
    values = values_for("ERM", lr=0.1, lr_schedule="cosine", warmup_steps=2, **recipe)
    plain = built("ERM", values)
    layers = [*list(plain.featurizer.backbone)[:3], plain.classifier]
    groups = [
        {"params": [parameter], "lr": 0.1 * scale, "weight_decay": 0.1 * (parameter.ndim > 1)}
        for layer, scale in zip(layers, [1 / 8, 1 / 4, 1 / 2, 1], strict=True)
        for parameter in layer.parameters()
    ]
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [0.5, 1, 1, 0.5, math.nan].__getitem__)
    for step in range(STEPS):
        batch = toy_batch(step, size=SIZE)
        optimizer.zero_grad()
        F.cross_entropy(plain.forward(batch.x)[1], batch.y, label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_(plain.modules().parameters(), 0.05)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(stepped(built("ERM", values)).weights(), plain.weights(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["ERM", "ANDMask"])
def test_lp_ft_moves_the_head_at_its_own_rate_and_only_then_the_backbone(name):
    algorithm = built(name, values_for(name, tuning="lp_ft", probe_steps=1, probe_lr=0.25, weight_decay=0.1))
    start, head = algorithm.featurizer.weights_identity(), algorithm.classifier.weight.detach().clone()
    assert stepped(algorithm, 1).featurizer.weights_identity() == start
    assert (algorithm.classifier.weight - head).abs().max().item() == pytest.approx(0.25, rel=1e-3)
    assert stepped(algorithm, 1).featurizer.weights_identity() != start


def test_a_plug_in_is_refused_the_settings_that_it_would_ignore():
    class Mine(Algorithm):
        def objective(self, batch):
            loss = F.cross_entropy(self.forward(batch.x)[1], batch.y) / self.task.n_domains
            return loss, {"loss": loss}

        def make_optimizer(self, parameters):
            return torch.optim.SGD(parameters, 0.1)

    class Assigns(ERM):
        def build(self):
            self.optimizer = torch.optim.SGD(self.modules().parameters(), 0.1)

    for name, value in {"label_smoothing": 0.1, "optimizer": "lion", "domains_per_step": 2}.items():
        with pytest.raises(UserError, match=f"Mine does not work with {name}"):
            Mine.check(values_for("ERM", **{name: value}), 3)
    task = built("ERM", values_for("ERM")).task
    with pytest.raises(UserError, match="makes its own optimiser"):
        Assigns(task, values_for("ERM", optimizer="lion"))
    results = []
    for schedule in ("constant", "cosine"):
        torch.manual_seed(0)
        results.append(logits_of(stepped(Assigns(task, values_for("ERM", lr_schedule=schedule)))))
    assert not torch.equal(*results)


def test_a_plug_in_s_own_hyperparameter_keeps_its_meaning():
    class Mine(ERM):
        space = {"label_smoothing": Hparam(0.5), "optimizer": Hparam("mine")}

    values, task = (
        values_for("ERM") | {"label_smoothing": 0.5, "optimizer": "mine"},
        built("ERM", values_for("ERM")).task,
    )
    Mine.check(values, 3)
    torch.manual_seed(0)
    assert torch.equal(logits_of(stepped(Mine(task, values))), outcome("ERM"))
