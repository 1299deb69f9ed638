"""A diffusers whose internals have changed keeps its own passes."""

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D

from oodbench.diffusion import streamlining
from tests.diffusion.test_streamlining import NETWORKS


@pytest.fixture(autouse=True)
def checked_afresh():
    streamlining._agrees_with_diffusers.cache_clear()
    yield
    streamlining._agrees_with_diffusers.cache_clear()


def replaced(network):
    return {type(block).__name__ for block in network.modules() if "forward" in vars(block)}


def test_the_installed_diffusers_passes_the_check_which_draws_none_of_the_callers_numbers():
    network, state = NETWORKS["one head"](), torch.get_rng_state()
    streamlining.streamline(network)
    assert replaced(network) == {"ResnetBlock2D", "Upsample2D", "Attention", "GroupNorm"}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("change", ["another formula", "a renamed layer", "a renamed setting"])
def test_changed_internals_give_diffusers_own_output(change, monkeypatch):
    construct, forward = ResnetBlock2D.__init__, ResnetBlock2D.forward
    name = "dropout" if change == "a renamed layer" else "skip_time_act"

    def construct_renamed(block, **settings):
        construct(block, **settings)
        block.renamed = getattr(block, name)
        delattr(block, name)

    def forward_changed(block, *inputs):
        setattr(block, name, block.renamed)
        output = forward(block, *inputs)
        delattr(block, name)
        return output

    if change == "another formula":
        monkeypatch.setattr(ResnetBlock2D, "forward", lambda block, *inputs: forward(block, *inputs) + 0.01)
    else:
        monkeypatch.setattr(ResnetBlock2D, "__init__", construct_renamed)
        monkeypatch.setattr(ResnetBlock2D, "forward", forward_changed)
    network, images = NETWORKS["one head"](), torch.randn(1, 3, 8, 8)
    expected = network(images, 5).sample
    streamlining.streamline(network)
    assert "ResnetBlock2D" not in replaced(network)
    torch.testing.assert_close(network(images, 5).sample, expected)
