"""Moving an image toward a source distribution: add noise, then follow the denoiser's ODE back."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oodbench.compute import interruption
from oodbench.compute.machine import available_cores
from oodbench.core.errors import UserError
from oodbench.core.hashing import seed_hash
from oodbench.diffusion.denoiser import Denoiser
from oodbench.diffusion.settings import Sampler, noise_levels

_NOISE_THREADS = 4
_GPU_BATCH_SIZES = 4
"""A GPU picks kernels anew for each batch size, which takes longer than a few spare rows."""


@torch.no_grad()
def invert(denoiser: Denoiser, clean: Tensor, noise: Tensor, start_time: float, sampler: Sampler) -> Tensor:
    scheduler, timesteps = _schedule(denoiser, start_time, sampler)
    alpha = scheduler.alphas_cumprod[timesteps[0]].item()
    sample = alpha**0.5 * clean + (1 - alpha) ** 0.5 * noise
    for timestep in timesteps:
        output = denoiser.predict(sample, torch.full((len(sample),), timestep, device=sample.device))
        sample = scheduler.step(output, timestep, sample).prev_sample
    return sample


def _schedule(denoiser: Denoiser, start_time: float, sampler: Sampler) -> tuple[Any, list[int]]:
    from diffusers import DDIMScheduler, DPMSolverMultistepScheduler

    if sampler.solver == "ddim":
        scheduler = DDIMScheduler(**denoiser.schedule, clip_sample=False, timestep_spacing="trailing")
        scheduler.set_timesteps(sampler.steps)
        return scheduler, scheduler.timesteps[-sampler.calls(start_time) :].tolist()
    scheduler = DPMSolverMultistepScheduler(**denoiser.schedule)
    levels = noise_levels(start_time, denoiser.schedule_steps)
    steps = sampler.calls(start_time, denoiser.schedule_steps)
    timesteps = [round(levels * step / steps) - 1 for step in range(steps, 0, -1)]
    scheduler.set_timesteps(timesteps=timesteps)
    return scheduler, timesteps


def image_noise(pixels: Tensor, shape: torch.Size, start_time: float, seed: int) -> Tensor:
    """Seeded by each image's own pixels, so it is the same in any batch, shard, device and source model."""
    images, noise = pixels.contiguous().cpu().numpy(), torch.empty(len(pixels), *shape)

    def fill(rows: np.ndarray) -> None:
        generator = torch.Generator()
        for row in rows.tolist():
            checksum = hashlib.sha256(images[row].data).hexdigest()
            noise[row].normal_(generator=generator.manual_seed(seed_hash(checksum, float(start_time), seed)))

    threads = min(available_cores(), _NOISE_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, np.array_split(np.arange(len(images)), threads)))
    return noise


def as_pixels(images: Tensor) -> Tensor:
    return (images * 255).round_().clamp_(0, 255).to(torch.uint8)


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


@dataclass(frozen=True)
class Translator:
    """A denoiser as a function from images in [0, 1] and a start time to images of the same size."""

    denoiser: Denoiser
    sampler: Sampler = field(default_factory=Sampler)
    seed: int = 0
    batch_size: int | None = None

    def __call__(self, images: Tensor, start_time: float) -> Tensor:
        return restored(self.transfer(images, start_time), images)

    def in_one_call(self) -> Translator:
        """Its transfer is the denoiser's direct estimate of the clean image."""
        return replace(self, sampler=Sampler(steps=1))

    @torch.no_grad()
    def transfer(self, images: Tensor, start_time: float) -> Tensor:
        """Uint8 at the denoiser's size, as the cache stores it."""
        denoiser, transferred = self.denoiser, []
        device, size = denoiser.hardware.device, self.batch_size or denoiser.batch_size
        unit = max(1, size // _GPU_BATCH_SIZES) if device.type == "cuda" else 1
        for batch in images.split(size):
            interruption.check()
            pixels = as_pixels(batch).cpu()
            rows = torch.arange(math.ceil(len(batch) / unit) * unit, device=device) % len(batch)
            clean = denoiser.encode(resized(batch.to(device), (denoiser.image_size,) * 2)[rows] * 2 - 1)
            noise = image_noise(pixels, clean.shape[1:], start_time, self.seed).to(device)[rows]
            result = denoiser.decode(invert(denoiser, clean, noise, start_time, self.sampler))[: len(batch)]
            if not result.isfinite().all():
                raise UserError("the denoiser gave values that are not finite")
            transferred.append(as_pixels((result + 1) / 2).cpu())
        return torch.cat(transferred)


def restored(pixels: Tensor, like: Tensor) -> Tensor:
    """Stored transfers in the size, range and place of the images that they came from."""
    return resized(pixels.to(like.device).to(like.dtype) / 255, tuple(like.shape[2:]))
