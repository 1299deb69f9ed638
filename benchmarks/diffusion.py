"""Fitting and transferring, against the plain fp32 loops of diffusers' tutorials, with equal networks and steps."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler
from torch import Tensor

from benchmarks.timing import print_header, print_row
from oodbench.diffusion.ddpm import new_ddpm
from oodbench.diffusion.denoiser import for_inference
from oodbench.diffusion.fitting import Fitter
from oodbench.diffusion.sampling import Translator
from oodbench.diffusion.settings import DDPMSettings
from oodbench.hardware import Hardware, choose_hardware
from oodbench.snapshots import Snapshots

# A preset, the image size and the batch size.
CASES = [("small", 32, 32), ("paper", 32, 8)]
STEPS = 3


def plain_fit(unet: Any, images: Tensor) -> None:
    scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(unet.parameters(), 1e-4)
    for _ in range(STEPS):
        noise, timesteps = torch.randn_like(images), torch.randint(1000, (len(images),), device=images.device)
        predicted = unet(scheduler.add_noise(images, noise, timesteps), timesteps).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def plain_transfer(unet: Any, images: Tensor) -> None:
    scheduler = DPMSolverMultistepScheduler()
    scheduler.set_timesteps(timesteps=[399, 299, 199, 99])
    sample = scheduler.add_noise(images, torch.randn_like(images), scheduler.timesteps[:1])
    for timestep in scheduler.timesteps:
        sample = scheduler.step(unet(sample, timestep).sample, timestep, sample).prev_sample


def seconds(work: Callable[[], object]) -> float:
    """The second of two runs."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return time.perf_counter() - started


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cases = []
    # The plain loops go first, because choosing oodbench's hardware also tunes this process's allocator.
    for preset, size, batch_size in CASES:
        settings = DDPMSettings.parse({"kind": "ddpm", "preset": preset, "batch_size": batch_size, "steps": STEPS})
        unet = new_ddpm(settings, 3, size, Hardware(device, False)).unet.to(memory_format=torch.contiguous_format)
        images = torch.rand(batch_size, 3, size, size, device=device)
        cases.append(
            (
                settings,
                images,
                seconds(partial(plain_fit, unet, images)),
                seconds(partial(plain_transfer, unet, images)),
            )
        )

    print_header("Images a second", "Plain diffusers", "oodbench", "Ratio")
    hardware = choose_hardware()
    for settings, images, plain_fitting, plain_transferring in cases:
        denoiser = new_ddpm(settings, 3, images.shape[-1], hardware)
        fitting = seconds(partial(_fit, denoiser, settings, images))
        for_inference(denoiser.unet, hardware)
        transferring = seconds(partial(Translator(denoiser), images, 0.4))
        rows = [("Fitting", STEPS, plain_fitting, fitting), ("Transferring", 1, plain_transferring, transferring)]
        for work, passes, plain, ours in rows:
            rates = (f"{passes * len(images) / time_taken:.1f}" for time_taken in (plain, ours))
            print_row(f"{work}, `{settings.preset}` U-Net, {images.shape[-1]} pixels", *rates, f"{plain / ours:.1f}x")


def _fit(denoiser: Any, settings: DDPMSettings, images: Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Fitter(denoiser, settings, images.__getitem__, len(images)).run(0, Snapshots(Path(folder), float("inf")))


if __name__ == "__main__":
    main()
