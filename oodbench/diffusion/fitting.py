"""Fitting a denoiser to the in-splits of some source domains."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodbench.compute.replay import Replays, Tensors
from oodbench.compute.snapshots import Snapshots, seed_everything
from oodbench.compute.tensor_files import load_optimizer
from oodbench.core import layout, progress
from oodbench.core.errors import UserError
from oodbench.core.files import whole, write_json
from oodbench.datasets.trial import TrialData
from oodbench.diffusion.denoiser import PixelSource, TrainableDenoiser
from oodbench.diffusion.loading import new_denoiser
from oodbench.diffusion.precision import denoiser_hardware
from oodbench.diffusion.settings import FitSettings, FitSpec

_LOSS_POINTS = 50
log = logging.getLogger(__name__)


def fit(spec: FitSpec, data: TrialData, folder: Path, snapshots: Snapshots) -> None:
    settings, dataset, hardware = spec.denoiser, data.dataset, denoiser_hardware(spec.denoiser, spec.precision)
    seed_everything(spec.seed, "initialisation")
    if settings.kind == "exact":
        from oodbench.diffusion.exact import save_exact

        pixels, count = _training_images(data, spec.envs, settings.image_size or dataset.image_size)
        save_exact(pixels(np.arange(count)), folder / layout.MODEL)
        return
    denoiser = new_denoiser(settings, dataset.channels, dataset.image_size, hardware)
    pixels, count = _training_images(data, spec.envs, denoiser.image_size)
    if settings.kind == "ddpm" and settings.crop:
        pixels = _random_patches(pixels, settings.crop)
    fitter = Fitter(denoiser, settings, denoiser.clean_samples(pixels, count, folder), count)
    fitter.run(spec.seed, snapshots)
    with whole(folder / layout.MODEL) as scratch:
        denoiser.save(scratch)
    write_json(folder / layout.LOSSES, fitter.losses)


def _training_images(data: TrialData, envs: list[int], side: int) -> tuple[PixelSource, int]:
    """The domains' in-splits, numbered as one set."""
    images, splits = [data.images(env, side) for env in envs], [data.split(env).inside for env in envs]
    owners, indices = np.repeat(range(len(envs)), [len(split) for split in splits]), np.concatenate(splits)

    def pixels(numbers: np.ndarray) -> Tensor:
        batch = np.empty((len(numbers), side, side, data.dataset.channels), np.uint8)
        for owner, own in enumerate(images):
            rows = owners[numbers] == owner
            batch[rows] = own[indices[numbers[rows]]]
        return torch.from_numpy(batch).permute(0, 3, 1, 2)

    return pixels, len(indices)


def _random_patches(pixels: PixelSource, side: int) -> PixelSource:
    def patches(numbers: np.ndarray) -> Tensor:
        images = pixels(numbers)
        corners = torch.randint(images.shape[-1] - side + 1, (len(images), 2)).tolist()
        return torch.stack([images[at, :, y : y + side, x : x + side] for at, (y, x) in enumerate(corners)])

    return patches


class Fitter:
    def __init__(
        self, denoiser: TrainableDenoiser, settings: FitSettings, samples: Callable[[np.ndarray], Tensor], count: int
    ) -> None:
        from diffusers import DDPMScheduler

        self._denoiser, self._settings, self._samples, self._count = denoiser, settings, samples, count
        scheduler = DDPMScheduler(**denoiser.schedule)
        self._prediction = scheduler.config.prediction_type
        self._alphas_cumprod = scheduler.alphas_cumprod.to(denoiser.hardware.device)
        if settings.gradient_checkpointing:
            denoiser.unet.enable_gradient_checkpointing()
        self._parameters = [parameter for parameter in denoiser.unet.train().parameters() if parameter.requires_grad]
        self._weights = [parameter.detach() for parameter in self._parameters]
        self._average = [weight.clone() for weight in self._weights] if settings.ema_decay else []
        self._optimizer = torch.optim.AdamW(self._parameters, settings.lr, fused=True)
        hardware = denoiser.hardware
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._replays = Replays()
        self._step = 0
        self._recent: list[Tensor] = []
        self.losses: list[tuple[int, float]] = []

    def run(self, seed: int, snapshots: Snapshots) -> None:
        """Leaves the final weights, or their moving average, in the denoiser."""
        steps = self._settings.steps
        if state := snapshots.load():
            self._restore(state)
        for step in progress.count("Fitting", steps, self._step):
            seed_everything(seed, step)
            self._recent.append(self._update(np.random.default_rng([seed, step])))
            self._step = step + 1
            if self._step % math.ceil(steps / _LOSS_POINTS) == 0 or self._step == steps:
                self._log_loss()
            snapshots.offer(self._state)
        if self._average:
            torch._foreach_copy_(self._weights, self._average)

    def _update(self, random: np.random.Generator) -> Tensor:
        settings = self._settings
        inputs = {"clean": self._samples(random.integers(self._count, size=settings.batch_size))}
        # A recording allows neither checkpointing, which restores the random generator, nor the scaler's bookkeeping.
        plain = settings.gradient_checkpointing or self._scaler.is_enabled()
        loss = (self._gradients(inputs) if plain else self._replays.run("fit", self._gradients, inputs))["loss"]
        self._optimizer.param_groups[0]["lr"] = settings.lr * min(1, (self._step + 1) / (settings.warmup_steps + 1))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if self._average:
            # The decay starts low, or a short fit's average would be mostly the initial weights.
            decay = min(settings.ema_decay, (1 + self._step) / (10 + self._step))
            torch._foreach_lerp_(self._average, self._weights, 1 - decay)
        return loss

    def _gradients(self, inputs: Tensors) -> Tensors:
        """Leaves them in the parameters, where a replay will overwrite them."""
        settings, clean = self._settings, inputs["clean"]
        self._optimizer.zero_grad()
        noise = torch.randn(clean.shape, device=clean.device)
        levels = math.ceil(settings.max_time * len(self._alphas_cumprod))
        timesteps = torch.randint(levels, (len(clean),), device=clean.device)
        total = clean.new_zeros(())
        for part in zip(*(tensor.chunk(settings.accumulation) for tensor in (clean, noise, timesteps)), strict=True):
            loss = self._loss(*part) / settings.accumulation
            self._scaler.scale(loss).backward()
            total += loss.detach()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
        return {"loss": total}

    def _loss(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha = self._alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        signal, spread, snr = alpha.sqrt(), (1 - alpha).sqrt(), alpha / (1 - alpha)
        # Each target's squared error is this multiple of the clean sample's.
        target, multiple = {
            "epsilon": (noise, snr),
            "v_prediction": (signal * noise - spread * clean, snr + 1),
            "sample": (clean, 1),
        }[self._prediction]
        errors = (self._denoiser.predict(signal * clean + spread * noise, timesteps) - target).square()
        if self._settings.snr_gamma:
            errors = errors * snr.clamp(max=self._settings.snr_gamma) / multiple
        return errors.mean()

    def _log_loss(self) -> None:
        loss = sum(value.item() for value in self._recent) / len(self._recent)
        if not math.isfinite(loss):
            raise UserError(f"the denoiser's loss is not finite by step {self._step}; lower its lr")
        self.losses.append((self._step, loss))
        self._recent = []
        log.info("step %d  loss %.5f", self._step, loss)

    def _state(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "weights": self._weights + self._average,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "recent": self._recent,
            "losses": self.losses,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        for live, saved in zip(self._weights + self._average, state["weights"], strict=True):
            live.copy_(saved)
        load_optimizer(self._optimizer, state["optimizer"])
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])
        self._step, self._recent, self.losses = state["step"], state["recent"], state["losses"]
