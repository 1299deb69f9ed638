import pytest
import timm
import torch
from timm.models._hub import save_for_hf

from oodbench.core.errors import UserError
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.jobs.planner import plan_sweep
from oodbench.networks.featurizer import Featurizer, batch_norms
from oodbench.results.protocol import MIN_BF16_IMAGE_SIZE
from tests.helpers import tiny_sweep

DEFAULTS = {name: hparam.default for name, hparam in PHOTO_HPARAMS.items()} | {"pretrained": False}


def featurizer(backbone, side=32, bf16=False, **hparams):
    torch.manual_seed(0)
    return Featurizer(DEFAULTS | {"backbone": backbone, **hparams}, 3, side, bf16)


@pytest.mark.parametrize("backbone", ["resnet10t", "efficientnet_b0", "test_resnet", "test_vit", "test_convnext"])
def test_features_and_gradients_equal_timm_s_own_with_frozen_statistics(backbone):
    ours = featurizer(backbone).double()
    for norm in batch_norms(ours):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1)
    plain = (
        timm.create_model(backbone, num_classes=0, **({"img_size": 32} if "vit" in backbone else {})).double().eval()
    )
    plain.load_state_dict(ours.backbone.state_dict())
    images = torch.rand(2, 3, 32, 32, dtype=torch.float64)
    mean, std = (torch.tensor(plain.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    outputs = ours.train()(images), plain((images - mean) / std)
    assert outputs[0].shape == (2, ours.n_outputs)
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(out.square().sum(), list(net.parameters()))
        for out, net in zip(outputs, (ours, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients)
    assert all("forward" in vars(norm) for norm in batch_norms(ours))


@pytest.mark.parametrize("backbone", ["cnn7", "resnet10t"])
def test_bf16_gradients_are_sound_at_the_smallest_size_that_uses_them(backbone):
    images, gradients = torch.rand(12, 3, MIN_BF16_IMAGE_SIZE, MIN_BF16_IMAGE_SIZE), []
    for bf16 in (True, False):
        network = featurizer(backbone, bf16=bf16)
        slopes = torch.autograd.grad(network(images).square().sum(), list(network.parameters()))
        gradients.append(torch.cat([slope.flatten() for slope in slopes]))
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()


def test_the_small_cnn_has_seven_convolutions():
    assert sum(isinstance(module, torch.nn.Conv2d) for module in featurizer("cnn7").modules()) == 7


def test_the_dsi_paper_s_frozen_stages():
    network = featurizer("efficientnet_b0", frozen_stages=6).backbone
    trained = {name[:8] for name, parameter in network.named_parameters() if parameter.requires_grad}
    assert trained == {"blocks.6", "conv_hea", "bn2.weig", "bn2.bias"}


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_bf16_stays_inside_the_backbone_and_stages_can_be_hooked(backbone):
    network, seen = featurizer(backbone, bf16=True), {}
    images = torch.rand(2, 3, 32, 32)
    with network.hooked(lambda stage, maps: seen.setdefault(stage, maps)):
        hooked = network(images)
    assert hooked.dtype == torch.float32
    assert [maps.shape[1] for maps in seen.values()] == network.stage_widths
    torch.testing.assert_close(hooked, featurizer(backbone)(images), atol=0.05, rtol=0.05)


def test_a_backbone_without_feature_maps_is_refused_not_ignored():
    network = featurizer("coat_lite_tiny")
    with pytest.raises(UserError, match="needs feature maps"), network.hooked(lambda *_: None):
        network(torch.rand(2, 3, 32, 32))


def test_a_backbone_from_a_folder_takes_our_size_and_counts_by_its_weights(images, tmp_path):
    ids = []
    for _ in range(2):
        save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
        hparams = {"backbone": f"local-dir:{tmp_path}", "pretrained": True}
        ids.append(plan_sweep(tiny_sweep(images, tmp_path, hparams=hparams)).jobs[1].id)
    assert ids[0] != ids[1]
    assert featurizer(f"local-dir:{tmp_path}", pretrained=True)(torch.rand(2, 3, 32, 32)).shape == (2, 64)
