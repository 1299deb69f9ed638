"""What the sampler needs from a denoiser."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodbench.compute.hardware import Hardware
from oodbench.diffusion.precision import weights_dtype

_SCHEDULE_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "prediction_type",
    "rescale_betas_zero_snr",
)

PixelSource = Callable[[np.ndarray], Tensor]
"""Image numbers to uint8 [n, channels, side, side]."""


class Denoiser:
    def __init__(self, schedule: Mapping[str, Any], image_size: int, hardware: Hardware) -> None:
        self.schedule = {key: schedule[key] for key in _SCHEDULE_KEYS if key in schedule}
        """The part of a diffusers scheduler's config that defines the noise and the prediction."""
        self.image_size = image_size
        self.hardware = hardware

    @property
    def schedule_steps(self) -> int:
        return self.schedule.get("num_train_timesteps", 1000)

    @property
    def batch_size(self) -> int:
        pixels = 2**22 if self.hardware.device.type == "cuda" else 2**16
        return max(2, min(256, pixels // self.image_size**2))

    def encode(self, images: Tensor) -> Tensor:
        """Images in [-1, 1] to the space where the noise is added."""
        return images

    def decode(self, latents: Tensor) -> Tensor:
        return latents

    def predict(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """The noise, velocity or clean sample, as the schedule's `prediction_type` says."""
        raise NotImplementedError


class TrainableDenoiser(Denoiser):
    unet: Any

    def clean_samples(self, pixels: PixelSource, count: int, folder: Path) -> Callable[[np.ndarray], Tensor]:
        """Image numbers to what the noise is added to."""
        device = self.hardware.device
        return lambda numbers: signed(pixels(numbers).to(device, non_blocking=device.type == "cuda"))

    def save(self, folder: Path) -> None:
        """In diffusers' format."""
        raise NotImplementedError


def signed(pixels: Tensor) -> Tensor:
    return pixels.float().div_(127.5).sub_(1)


def for_inference(model: Any, hardware: Hardware) -> Any:
    """Cast once, so that autocast need not convert the weights at every call."""
    # Diffusers' own `to` warns about any cast.
    torch.nn.Module.to(model, hardware.device, weights_dtype(hardware))
    return model.to(memory_format=torch.channels_last).eval().requires_grad_(False)
