"""The algorithms that have no reference steps, against values worked out by hand or the slow way."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oodbench.algorithms import ALGORITHMS, Batch, Task, penalties
from oodbench.algorithms.adrmx import contrastive_loss
from oodbench.algorithms.eqrm import smoothed_quantile
from oodbench.algorithms.mixstyle import mix_styles
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.training.models import Blueprint
from tests.algorithms.toy import build, toy_batch, toy_hparams, train


def on_features(name, width=2, **fixed):
    """The algorithm in float64 with a featurizer that starts as the identity."""

    def make_featurizer(_channels):
        featurizer = nn.Linear(width, width, bias=False)
        nn.init.eye_(featurizer.weight)
        featurizer.n_outputs = width
        return featurizer

    torch.manual_seed(0)
    return ALGORITHMS[name](
        Task(2, 2, 1, make_featurizer, torch.device("cpu"), torch.float64), toy_hparams(name, **fixed)
    )


def batch_of(rows, labels):
    return Batch(torch.tensor(rows, dtype=torch.float64), torch.tensor(labels), 2, np.random.default_rng(0))


def set_linear(layer, weight):
    layer.weight.data = torch.tensor(weight, dtype=torch.float64)
    layer.bias.data.zero_()


def softplus(x):
    return math.log1p(math.exp(x))


def test_arm_gives_each_group_its_mean_context_and_trains_the_context_network():
    arm, seen = build("ARM", toy_hparams("ARM", batch_size=2)), []
    arm.featurizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    arm.modules().eval()
    x = toy_batch(0, 1, 5, arm.task.device).x
    arm.infer(x)
    maps = arm.context_net(x)[:, 0]
    first, second = (maps[0] + maps[1]) / 2, (maps[2] + maps[3]) / 2
    torch.testing.assert_close(seen[0][:, 3], torch.stack([first, first, second, second, maps[4]]))
    before = arm.context_net[0].weight.clone()
    train(arm, 1)
    assert not torch.equal(arm.context_net[0].weight, before)


def test_trm_equals_the_same_steps_by_autograd():
    trm = on_features("TRM", iters=0, cos_lambda=0.7, groupdro_eta=0.3)
    batch = batch_of([[1, 0], [0, 1], [0.5, 0.2], [0.9, 0.4], [-0.3, 1], [0.1, 0.1]], [0, 1, 0, 0, 1, 1])
    features = batch.x.clone().requires_grad_()
    domains = list(zip(features.split(3), batch.y.split(3), strict=True))
    expected = 0
    for own, (z, y) in enumerate(domains):
        weight, bias = (part.clone().requires_grad_() for part in (trm.heads[own, :, :-1], trm.heads[own, :, -1]))
        optimizer = torch.optim.SGD([weight, bias], 0.1)
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(F.linear(z.detach(), weight, bias), y).backward()
            optimizer.step()

        def risk(w, domain, bias=bias):
            return F.cross_entropy(F.linear(domains[domain][0], w, bias), domains[domain][1])

        hessian = torch.autograd.functional.hessian(lambda w, own=own, risk=risk: risk(w, own), weight).reshape(4, 4)
        series = sum(torch.linalg.matrix_power(torch.eye(4) - hessian, power) for power in range(11))
        direction = series @ torch.autograd.grad(risk(weight, 1 - own), weight)[0].flatten()
        slope = torch.autograd.grad(risk(weight, own), weight, create_graph=True)[0].flatten()
        expected = expected + (risk(weight, 1 - own) - 0.7 * direction @ slope) / 2

    actual = trm.transfer_risk(batch, features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, features), torch.autograd.grad(expected, features))


def test_transfer_gap_and_its_adversary_s_ball():
    transfer = on_features("Transfer", t_lambda=2.0, delta=0.05, lr_d=1.0)
    batch = batch_of([[1, 0], [0, 2]], [0, 0])
    set_linear(transfer.adversary, [[1, 0], [0, 1]])
    assert transfer.gap(batch, batch.x).item() == pytest.approx(2 * (softplus(2) - softplus(-1)))
    logs = transfer.update(batch)
    moved, centre = (
        nn.utils.parameters_to_vector(head.parameters()) for head in (transfer.adversary, transfer.classifier)
    )
    assert (moved - centre).norm().item() == pytest.approx(0.05)
    risks = batch.risks(transfer.infer(batch.x)[1])
    assert logs["gap"] > 2 * (risks.max() - risks.min())


def test_transfer_s_plain_descent_moves_the_real_network():
    transfer = on_features("Transfer", gda=True, lr=0.1)
    transfer.update(batch_of([[1, 0], [0, 2]], [0, 1]))
    assert not torch.equal(transfer.featurizer.weight, torch.eye(2, dtype=torch.float64))


def test_adrmx_contrastive_loss():
    # Rows 0 and 1 are partners at similarity 0; each is at -1 and 0 from the two others.
    batch = batch_of([[1, 0], [0, 3], [-2, 0], [0, -1]], [0, 0, 1, 2])
    assert contrastive_loss(batch, batch.x).item() == pytest.approx(math.log(2 + math.exp(-1 / 0.07)))


def test_adrmx_remixes_two_rows_of_one_class():
    adrmx = on_features("ADRMX", width=4)
    adrmx.classifier = nn.Identity()
    batch = batch_of([[0, 0]] * 4, [1, 0, 0, 0])
    invariant = torch.tensor([[0, 9.0], [1, 0], [1, 0], [1, 0]])
    domain = torch.tensor([[0, 9.0], [2, 0], [2, 0], [2, 0]])
    assert adrmx.remix_loss(adrmx.with_draws(batch), invariant, domain).item() == pytest.approx(
        softplus(-3) / 2, rel=1e-5
    )
    assert adrmx.remix_loss(adrmx.with_draws(batch_of([[0, 0]] * 2, [0, 1])), invariant[:2], domain[:2]) == 0


def test_urm_losses_with_a_constant_discriminator():
    urm = on_features("URM", urm_adv_lambda=0.2)
    set_linear(urm.classifier, [[1, 0], [0, 1]])
    nn.init.zeros_(urm.discriminator[-1].weight)
    nn.init.constant_(urm.discriminator[-1].bias, 1)
    logs = urm.update(batch_of([[1, 0], [0, 1]], [0, 1]))
    assert logs["loss"].item() == pytest.approx(softplus(-math.tanh(1)) + 0.2 * softplus(-1))
    assert logs["disc_loss"].item() == pytest.approx(softplus(-1) + 0.2 * softplus(1))


@pytest.mark.parametrize("lars", [False, True])
def test_erm_plus_plus_warms_up_the_head_and_predicts_with_the_mean(lars):
    erm = on_features("ERMPlusPlus", linear_steps=2, sma_start_iter=4, lr=0.1, linear_lr=0.1, lars=lars)
    batch, trail = batch_of([[1, 0.5], [0.2, 1]], [0, 1]), []
    for _ in range(6):
        erm.update(batch)
        trail.append([p.detach().clone() for p in (erm.featurizer.weight, erm.classifier.weight, erm.classifier.bias)])
    assert [torch.equal(weights[0], torch.eye(2, dtype=torch.float64)) for weights in trail[:3]] == [True, True, False]
    featurizer, weight, bias = (torch.stack(values).mean(dim=0) for values in zip(*trail[3:], strict=True))
    torch.testing.assert_close(erm.infer(batch.x)[1], F.linear(batch.x @ featurizer.T, weight, bias))


def test_miro_penalty():
    miro = build("MIRO", toy_hparams("MIRO", freeze_bn=True))
    batch = toy_batch(0, device=miro.task.device)
    assert miro.objective(batch)[1]["reg_loss"].item() == pytest.approx(4 * math.log(0.1) / 2, rel=1e-5)
    # Lifting the last stage's shift far enough lifts all of its outputs by just that much.
    for featurizer, shift in [(miro.pretrained, 100), (miro.featurizer, 102)]:
        featurizer.backbone[3].bn.bias.data += shift
    assert miro.objective(batch)[1]["reg_loss"].item() == pytest.approx((4 * math.log(0.1) + 2**2 / 0.1) / 2, rel=1e-4)


def test_mixstyle_mixes_means_and_spreads():
    maps = torch.tensor([[[-1.0, 0, 1]], [[7, 10, 13]]])
    mixed = mix_styles(maps, torch.tensor([0.5, 1.0]), torch.tensor([1, 0]))
    torch.testing.assert_close(mixed, torch.tensor([[[3.0, 5, 7]], [[7, 10, 13]]]))


def test_mixstyle_is_erm_when_it_never_fires_and_differs_when_it_does():
    losses = {p: train(build("MixStyle", toy_hparams("MixStyle", mixstyle_p=p)), 1)[0]["loss"] for p in (0.0, 1.0)}
    assert train(build("ERM", toy_hparams("ERM")), 1)[0]["loss"] == losses[0.0] != losses[1.0]


def test_eqrm_has_the_quantile_s_gradient_even_for_equal_risks():
    risks = torch.tensor([0.2, 0.5, 0.9], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: smoothed_quantile(values, 0.75), risks)
    equal = torch.full((3,), 0.5, requires_grad=True)
    smoothed_quantile(equal, 0.75).backward()
    torch.testing.assert_close(equal.grad, torch.full((3,), 1 / 3))


@pytest.mark.parametrize("distance", [penalties.coral, penalties.mmd])
def test_distances_keep_their_digits_on_wide_float32_features(distance):
    features = torch.randn(96, 2048, generator=torch.Generator().manual_seed(0)).relu() * 3
    groups = torch.arange(96) // 32
    assert distance(features, groups, 3).item() == pytest.approx(
        distance(features.double(), groups, 3).item(), rel=1e-4
    )


def test_rdm_is_in_bf16_only_on_request():
    blueprint = Blueprint("RDM", {}, ["a", "b"], 2, 3, 224, "auto")
    assert (blueprint.hardware().bf16, replace(blueprint, precision="bf16").hardware().bf16) == (False, True)


def test_selfreg_partners_are_permutations_within_each_class():
    batch = toy_batch(3)
    draws = build("SelfReg", toy_hparams("SelfReg")).draw(batch)
    for partners in (draws["partner_a"], draws["partner_b"]):
        assert torch.equal(batch.y[partners], batch.y)
        assert sorted(partners.tolist()) == list(range(len(batch.y))) != partners.tolist()


def test_state_that_a_plug_in_first_creates_in_a_step_is_restored(tmp_path):
    original, restored = on_features("ERM"), on_features("ERM")
    original.centre, original.count, restored.centre = torch.ones(3), np.int64(7), None
    save_tree(tmp_path / "state", original.state_dict())
    restored.load_state_dict(load_tree(tmp_path / "state"))
    assert (restored.centre.tolist(), restored.count) == ([1, 1, 1], 7)
