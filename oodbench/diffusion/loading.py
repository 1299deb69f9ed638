"""Denoisers of each kind: new ones to fit, and fitted ones from their folders."""

from collections.abc import Mapping
from pathlib import Path

from oodbench.compute.hardware import Hardware
from oodbench.diffusion.denoiser import Denoiser, TrainableDenoiser, for_inference
from oodbench.diffusion.settings import DDPMSettings, DenoiserSettings, StableDiffusionSettings


def new_denoiser(
    settings: DDPMSettings | StableDiffusionSettings, channels: int, image_size: int, hardware: Hardware
) -> TrainableDenoiser:
    if settings.kind == "stable_diffusion":
        from oodbench.diffusion.stable_diffusion import new_stable_diffusion

        return new_stable_diffusion(settings, hardware)
    from oodbench.diffusion.ddpm import new_ddpm

    return new_ddpm(settings, channels, image_size, hardware)


def load_denoisers(
    settings: DenoiserSettings, models: Mapping[str, str], hardware: Hardware, image_size: int | None = None
) -> dict[str, Denoiser]:
    """`models` gives each source's folder or hub id. `image_size` is the classifier's."""
    if settings.kind == "exact":
        from oodbench.diffusion.exact import load_exact

        return {name: load_exact(Path(model), hardware) for name, model in models.items()}
    if settings.kind == "stable_diffusion":
        from oodbench.diffusion.stable_diffusion import load_stable_diffusion

        return load_stable_diffusion(settings, models, hardware)
    from oodbench.diffusion.ddpm import load_ddpm

    denoisers = {name: load_ddpm(model, hardware, settings.side(image_size)) for name, model in models.items()}
    for denoiser in denoisers.values():
        for_inference(denoiser.unet, hardware)
    return dict(denoisers)
