"""The cheaper passes against diffusers' and torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, UNet2DModel
from torch import nn

from oodbench.compute.hardware import choose_hardware
from oodbench.compute.snapshots import Snapshots
from oodbench.diffusion.ddpm import new_ddpm
from oodbench.diffusion.denoiser import for_inference
from oodbench.diffusion.fitting import Fitter
from oodbench.diffusion.group_norm import normalised_silu
from oodbench.diffusion.sampling import Translator
from oodbench.diffusion.settings import DDPMSettings
from oodbench.diffusion.streamlining import streamline
from tests.helpers import needs_gpu

BLOCKS = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
SIZES = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4}
NETWORKS = {
    "plain": lambda: UNet2DModel(**BLOCKS, **SIZES),
    "one head": lambda: UNet2DModel(**BLOCKS, **SIZES, attention_head_dim=None, downsample_padding=0),
    "scale and shift": lambda: UNet2DModel(**BLOCKS, **SIZES, resnet_time_scale_shift="scale_shift"),
    "resampling residuals": lambda: UNet2DModel(**BLOCKS, **SIZES, downsample_type="resnet", upsample_type="resnet"),
    "scaled, with gelu": lambda: UNet2DModel(**BLOCKS, **SIZES, mid_block_scale_factor=2, act_fn="gelu"),
    "autoencoder": lambda: AutoencoderKL(3, 3, ["DownEncoderBlock2D"] * 2, ["UpDecoderBlock2D"] * 2, **SIZES),
}


def with_gradients(output, inputs):
    slopes = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, inputs, slopes)


@pytest.fixture(params=["cpu formulas", "gpu formulas"])
def either_formula(request, monkeypatch):
    """Both run on a CPU."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", request.param == "gpu formulas", raising=False)


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_and_gradients_are_diffusers_own(name, either_formula):
    torch.manual_seed(0)
    theirs = NETWORKS[name]().double()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = copy.deepcopy(theirs).to(memory_format=torch.channels_last)
    streamline(ours)
    assert any("forward" in vars(block) for block in ours.modules())
    images = torch.randn(2, 3, 8, 12, dtype=torch.float64, requires_grad=True)
    times = [] if name == "autoencoder" else [torch.tensor([3, 700])]
    results = [with_gradients(net(images, *times).sample, [images, *net.parameters()]) for net in (ours, theirs)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("offset", [0, 3])
def test_group_norm_in_bf16_errs_little_more_than_rounding_its_input_does(offset, either_formula):
    torch.manual_seed(0)
    norm = nn.GroupNorm(4, 32)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    maps = (torch.randn(4, 32, 16, 16) + offset).to(memory_format=torch.channels_last).requires_grad_()
    inputs = [maps, *norm.parameters()]
    exact, rounded = (
        with_gradients(F.silu(norm(maps)), inputs),
        with_gradients(normalised_silu(norm, maps.bfloat16()), inputs),
    )
    assert rounded[0].dtype == torch.bfloat16 and rounded[0].stride() == maps.stride()
    for ours, theirs in zip(rounded, exact, strict=True):
        assert (ours - theirs).norm() < 2**-8 * (2 + offset) * theirs.norm()


@needs_gpu
def test_replayed_fits_and_transfers_equal_plain_ones(tmp_path, monkeypatch):
    settings = DDPMSettings(kind="ddpm", widths=[8, 16], attention=[8], steps=8, batch_size=4, accumulation=2, lr=1e-2)
    images, results = torch.rand(11, 3, 16, 16, device="cuda"), []
    for graphs in "01":
        monkeypatch.setenv("OODBENCH_CUDA_GRAPHS", graphs)
        torch.manual_seed(0)
        denoiser = new_ddpm(settings, 3, 16, choose_hardware())
        fitter = Fitter(denoiser, settings, images.__getitem__, len(images))
        fitter.run(0, Snapshots(tmp_path, 1e9))
        for_inference(denoiser.unet, denoiser.hardware)
        results.append((fitter.losses, Translator(denoiser, batch_size=8).transfer(images, 0.4)))
        assert bool(fitter._replays._recordings) == bool(denoiser._replays._recordings) == (graphs == "1")
    torch.testing.assert_close(*results)
