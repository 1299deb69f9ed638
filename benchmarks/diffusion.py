"""Fitting and transferring, against the plain fp32 loops of diffusers' tutorials at equal sizes and steps.

With --streamlining, oodbench's own loops with and without its cheaper passes for diffusers' blocks.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from diffusers import AutoencoderKL, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DConditionModel, UNet2DModel
from torch import Tensor

from benchmarks.timing import call_seconds, print_header, print_row
from oodbench.compute.hardware import Hardware, choose_hardware, tune_process
from oodbench.compute.snapshots import Snapshots
from oodbench.diffusion.ddpm import new_ddpm
from oodbench.diffusion.denoiser import for_inference
from oodbench.diffusion.fitting import Fitter
from oodbench.diffusion.loading import new_denoiser
from oodbench.diffusion.sampling import Translator, as_pixels
from oodbench.diffusion.settings import DDPMSettings, FitSettings, StableDiffusionSettings
from oodbench.dsi.logit_blocks import BLOCK_SIZE


class Case(NamedTuple):
    name: str
    settings: DDPMSettings | StableDiffusionSettings
    transfer_batch: int
    n_transfers: int

    def images(self, count: int, device: torch.device) -> Tensor:
        side = self.settings.image_size or 0
        return torch.rand(count, 3, side, side, device=device)


def cases(on_gpu: bool, stable_diffusion: str | None) -> list[Case]:
    # A preset, the side, the fit's batch and steps, and the transfers' batch and count.
    sizes: list[tuple[Any, ...]] = [
        ("small", 32, 32, 20, 64, 256),
        ("small", 64, 16, 10, 16, 64),
        ("paper", 32, 16, 5, 32, 32),
    ]
    if on_gpu:
        sizes = [("small", 32, 32, 200, 256, 4096), ("small", 64, 32, 200, 256, 2048), ("paper", 64, 32, 60, 256, 512)]
    found = [
        Case(
            f"`{preset}` U-Net, {side} pixels",
            DDPMSettings(kind="ddpm", preset=preset, image_size=side, batch_size=batch, steps=steps),
            *transfers,
        )
        for preset, side, batch, steps, *transfers in sizes
    ]
    if stable_diffusion:
        settings = StableDiffusionSettings(kind="stable_diffusion", pretrained=stable_diffusion, steps=12)
        found.append(Case("Stable Diffusion, 256 pixels", settings, 64, 128))
    return found


class Plain:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.vae: Any = None
        self.prompt: list[Tensor] = []
        if case.settings.kind == "ddpm":
            config = new_ddpm(case.settings, 3, 0, Hardware(device, False)).unet.config
            self.unet = UNet2DModel.from_config(config).to(device)
        else:
            self.unet = UNet2DConditionModel.from_pretrained(case.settings.pretrained, subfolder="unet").to(device)
            self.vae = AutoencoderKL.from_pretrained(case.settings.pretrained, subfolder="vae").to(device)
            self.prompt = [torch.randn(1, 77, self.unet.config.cross_attention_dim, device=device)]

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        return self.vae.encode(images).latent_dist.sample() * self.vae.config.scaling_factor if self.vae else images

    def predict(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        return self.unet(noisy, timesteps, *(prompt.expand(len(noisy), -1, -1) for prompt in self.prompt)).sample

    def fit(self, images: Tensor, steps: int) -> None:
        scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(self.unet.train().parameters(), 1e-4)
        for _ in range(steps):
            clean = self.encode(images)
            noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=clean.device)
            predicted = self.predict(scheduler.add_noise(clean, noise, timesteps), timesteps)
            torch.nn.functional.mse_loss(predicted, noise).backward()
            torch.nn.utils.clip_grad_norm_(self.unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def transfer(self, images: Tensor, batch_size: int) -> None:
        self.unet.eval()
        scheduler = DPMSolverMultistepScheduler()
        for batch in images.split(batch_size):
            scheduler.set_timesteps(timesteps=[399, 299, 199, 99])
            clean = self.encode(batch)
            sample = scheduler.add_noise(clean, torch.randn_like(clean), scheduler.timesteps[:1])
            for timestep in scheduler.timesteps:
                sample = scheduler.step(self.predict(sample, timestep), timestep, sample).prev_sample
            as_pixels(self.vae.decode(sample / self.vae.config.scaling_factor).sample if self.vae else sample).cpu()


class Ours:
    def __init__(self, case: Case, _device: torch.device, precision: str = "auto") -> None:
        self.settings, self.hardware = case.settings, choose_hardware(precision)
        self.denoiser = new_denoiser(case.settings, 3, 0, self.hardware)

    def fit(self, images: Tensor, steps: int) -> None:
        settings: FitSettings = self.settings.model_copy(update={"steps": steps})
        pixels = as_pixels(images).cpu()
        with tempfile.TemporaryDirectory() as folder:
            samples = self.denoiser.clean_samples(pixels.__getitem__, len(images), Path(folder))
            Fitter(self.denoiser, settings, samples, len(images)).run(0, Snapshots(Path(folder), float("inf")))

    def transfer(self, images: Tensor, batch_size: int) -> None:
        if self.denoiser.unet.training:
            for_inference(self.denoiser.unet, self.hardware)
        for block in images.split(BLOCK_SIZE):
            Translator(self.denoiser, batch_size=batch_size).transfer(block, 0.4)


def rates(kind: type[Plain | Ours], case: Case, device: torch.device) -> tuple[float, float]:
    """Images a second in a whole fit, and in transfers, each after a short one that loads the kernels."""
    loops, steps = kind(case, device), case.settings.steps
    batch, images = case.images(case.settings.batch_size, device), case.images(case.n_transfers, device)
    size = case.transfer_batch
    call_seconds(lambda: loops.fit(batch, 1))
    fitting = call_seconds(lambda: loops.fit(batch, steps))
    call_seconds(lambda: loops.transfer(images[:size], size))
    transferring = call_seconds(lambda: loops.transfer(images, size))
    return steps * len(batch) / fitting, len(images) / transferring


def compare_with_plain(chosen: list[Case], device: torch.device) -> None:
    # The plain loops go first, because tuning the process cannot be undone.
    plain = [rates(Plain, case, device) for case in chosen]
    tune_process()
    print_header("Images a second", "Plain diffusers", "oodbench", "Ratio")
    for case, theirs in zip(chosen, plain, strict=True):
        for work, slow, fast in zip(("Fitting", "Transferring"), theirs, rates(Ours, case, device), strict=True):
            print_row(f"{work}, {case.name}", f"{slow:,.1f}", f"{fast:,.1f}", f"{fast / slow:.1f}x")


def without_streamlining(case: Case, device: torch.device, precision: str) -> Ours:
    with mock.patch(f"oodbench.diffusion.{case.settings.kind}.streamline"):
        return Ours(case, device, precision)


def seconds(work: Callable[[Ours], None], loops: Ours) -> float:
    """On a CPU, the time that this process computed, which other programs disturb less."""
    started = time.process_time()
    elapsed = call_seconds(lambda: work(loops))
    return elapsed if loops.hardware.device.type == "cuda" else time.process_time() - started


def compare_streamlining(case: Case, device: torch.device, precision: str, repeats: int) -> None:
    """The two take turns, so that a change in the machine's load meets both."""
    pair = without_streamlining(case, device, precision), Ours(case, device, precision)
    on_gpu = device.type == "cuda"
    steps, count = (case.settings.steps, case.n_transfers) if on_gpu else (2, case.transfer_batch // 2)
    batch, images = case.images(case.settings.batch_size, device), case.images(count, device)
    for name, n_images, work in [
        ("Fitting", steps * len(batch), lambda loops: loops.fit(batch, steps)),
        ("Transferring", count, lambda loops: loops.transfer(images, case.transfer_batch)),
    ]:
        # The first round loads the kernels.
        rounds = [[seconds(work, loops) for loops in pair] for _ in range(1 + repeats)][1:]
        medians = [f"{n_images / statistics.median(times):,.1f}" for times in zip(*rounds, strict=True)]
        ratios = [slow / fast for slow, fast in rounds]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print_row(f"{name}, {case.name}, {pair[0].hardware.precision}", *medians, spread)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stable_diffusion", help="a pipeline to time too; see benchmarks.random_stable_diffusion")
    parser.add_argument("--streamlining", action="store_true", help="compare with and without the cheaper passes")
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="with --streamlining")
    parser.add_argument("--repeats", type=int, default=5, help="with --streamlining")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen = cases(device.type == "cuda", args.stable_diffusion)
    if not args.streamlining:
        compare_with_plain(chosen, device)
        return
    tune_process()
    print_header("Images a second", "Diffusers' passes", "Streamlined", "Median ratio (range)")
    for case in chosen:
        compare_streamlining(case, device, args.precision, args.repeats)


if __name__ == "__main__":
    main()
