"""However a folded network is used, it computes what the plain one does."""

import copy

import pytest
import timm
import torch
from torch import nn

from oodbench.networks.featurizer import batch_norms
from oodbench.networks.folding import fold_frozen_batch_norm


def without_statistics(network):
    for norm in batch_norms(network):
        norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None


def with_other_norms(network):
    network.bn1 = nn.Identity()


def with_a_wrapped_convolution(network):
    name, stem = next(network.named_children())
    setattr(network, name, nn.Sequential(stem, nn.Tanh()))


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet"])
@pytest.mark.parametrize(
    "change", [nn.Module.eval, nn.Module.train, without_statistics, with_other_norms, with_a_wrapped_convolution]
)
def test_a_changed_copy_of_a_folded_network_equals_the_plain_one(backbone, change):
    torch.manual_seed(0)
    plain, images = timm.create_model(backbone).double().eval(), torch.rand(4, 3, 32, 32, dtype=torch.float64)
    for norm in batch_norms(plain):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1)
    original = copy.deepcopy(plain)
    fold_frozen_batch_norm(original)
    folded, before = copy.deepcopy(original), plain(images)
    assert all("forward" in vars(norm) for norm in batch_norms(folded))
    change(plain)
    change(folded)
    for _ in range(2):
        torch.testing.assert_close(folded(images), plain(images))
        torch.testing.assert_close(folded.state_dict(), plain.state_dict())
        plain.eval()
        folded.eval()
    torch.testing.assert_close(original(images), before)
