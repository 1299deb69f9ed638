"""A U-Net that denoises pixels (Ho et al., 2020)."""

import math
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor

from oodbench.compute.hardware import Hardware
from oodbench.compute.replay import Replays, Tensors
from oodbench.core.errors import UserError
from oodbench.diffusion.denoiser import TrainableDenoiser
from oodbench.diffusion.settings import DDPMSettings
from oodbench.diffusion.streamlining import streamline
from oodbench.diffusion.weights import denoiser_folder, weights_variant

_REFERENCE_STEPS = 1000
_LARGEST_REPLAYED_MAP = 2**25
"""Beyond so many values a GPU is slower than the launches, and a replay would only hold memory."""


class DDPM(TrainableDenoiser):
    def __init__(self, unet: Any, schedule: dict[str, Any], hardware: Hardware) -> None:
        size = unet.config.sample_size
        super().__init__(schedule, size if isinstance(size, int) else size[0], hardware)
        self.unet = unet.to(hardware.device, memory_format=torch.channels_last)
        streamline(unet)
        self._replays = Replays()

    def predict(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        inputs = {"noisy": noisy, "timesteps": timesteps}
        if torch.is_grad_enabled() or noisy[:, 0].numel() * self.unet.conv_in.out_channels > _LARGEST_REPLAYED_MAP:
            return self._predict(inputs)["output"]
        # Moving or casting the weights outdates a recording.
        return self._replays.run(self.unet.conv_in.weight.data_ptr(), self._predict, inputs)["output"]

    def _predict(self, inputs: Tensors) -> Tensors:
        noisy, timesteps = inputs["noisy"], inputs["timesteps"]
        with self.hardware.autocast():
            output = self.unet(noisy.contiguous(memory_format=torch.channels_last), timesteps).sample
        # A model with learnt variances appends them as further channels.
        return {"output": output[:, : noisy.shape[1]].float()}

    def save(self, folder: Path) -> None:
        from diffusers import DDPMPipeline

        unet = self.unet.to(memory_format=torch.contiguous_format)
        DDPMPipeline(unet=unet, scheduler=DDPMScheduler(**self.schedule)).save_pretrained(folder)


def new_ddpm(settings: DDPMSettings, channels: int, image_size: int, hardware: Hardware) -> DDPM:
    """`image_size` is the classifier's, which a pretrained model's own size overrides unless it is fitted on crops."""
    if settings.pretrained:
        denoiser = load_ddpm(settings.pretrained, hardware, settings.side(image_size))
        if denoiser.unet.config.in_channels != channels:
            raise UserError(f"{settings.pretrained} is not a model of images with {channels} channels")
        halvings = len(denoiser.unet.config.block_out_channels) - 1
        if uneven := [side for side in (denoiser.image_size, settings.crop) if side and side % 2**halvings]:
            raise UserError(f"{settings.pretrained} cannot halve {uneven[0]} pixels evenly {halvings} times")
        return denoiser
    size = settings.image_size or image_size
    attends = [(settings.crop or size) >> level in settings.attention for level in range(len(settings.widths))]
    unet = UNet2DModel(
        sample_size=size,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=settings.widths,
        layers_per_block=settings.layers_per_block,
        down_block_types=["AttnDownBlock2D" if attend else "DownBlock2D" for attend in attends],
        up_block_types=["AttnUpBlock2D" if attend else "UpBlock2D" for attend in reversed(attends)],
        add_attention=bool(settings.attention),
        attention_head_dim=None,
        norm_num_groups=math.gcd(32, *(width // 4 for width in settings.widths)),
    )
    # The betas shrink as the schedule grows, so that a fraction of it is the same noise at any length.
    scale = _REFERENCE_STEPS / settings.schedule_steps
    scheduler = DDPMScheduler(settings.schedule_steps, 1e-4 * scale, 0.02 * scale, prediction_type=settings.prediction)
    return DDPM(unet, scheduler.config, hardware)


def load_ddpm(model: str | Path, hardware: Hardware, image_size: int | None = None) -> DDPM:
    """A pipeline's folder or hub id. The first ones kept everything at the top instead of in subfolders."""
    folder = denoiser_folder(model)
    unet_folder, scheduler_folder = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    unet = UNet2DModel.from_pretrained(unet_folder, use_safetensors=True, variant=weights_variant(unet_folder, ""))
    if image_size:
        unet.register_to_config(sample_size=image_size)
    return DDPM(unet, DDPMScheduler.from_pretrained(scheduler_folder).config, hardware)
