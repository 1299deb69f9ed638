"""Stable Diffusion 1.x with the empty prompt and no guidance. Only the U-Net, or a LoRA of it, is trained."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import Tensor

from oodbench.compute import interruption
from oodbench.compute.hardware import Hardware
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.diffusion.denoiser import Denoiser, PixelSource, TrainableDenoiser, for_inference, signed
from oodbench.diffusion.settings import StableDiffusionSettings
from oodbench.diffusion.streamlining import streamline
from oodbench.diffusion.weights import LORA_FILE, denoiser_folder, weights_variant

_LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
_AUTOENCODER_PIXELS = 2**19
"""At a time. Its maps have the image's full size, and would outweigh the U-Net's many times."""


@dataclass(frozen=True)
class _Base:
    """The parts that are never trained."""

    vae: Any
    empty_prompt: Tensor
    schedule: Mapping[str, Any]

    @classmethod
    def load(cls, model: str, hardware: Hardware) -> _Base:
        from transformers import CLIPTextModel, CLIPTokenizer

        folder = denoiser_folder(model)
        tokenizer = CLIPTokenizer.from_pretrained(folder, subfolder="tokenizer")
        tokens = tokenizer("", padding="max_length", max_length=tokenizer.model_max_length, return_tensors="pt")
        encoder = _load_part(CLIPTextModel, folder, "text_encoder")
        with torch.no_grad():
            empty_prompt = encoder(tokens.input_ids)[0].to(hardware.device, torch.float32)
        # Without `Float16`, because an autoencoder's activations can overflow fp16.
        vae = for_inference(_load_part(AutoencoderKL, folder, "vae"), Hardware(**vars(hardware)))
        streamline(vae)
        return cls(vae, empty_prompt, DDPMScheduler.from_pretrained(folder, subfolder="scheduler").config)


class StableDiffusion(TrainableDenoiser):
    def __init__(self, base: _Base, unet: Any, image_size: int, hardware: Hardware, adapter: str | None = None) -> None:
        super().__init__(base.schedule, image_size, hardware)
        self._base, self.unet, self._adapter = base, unet, adapter

    def _posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Its mean and standard deviation, in the U-Net's units."""
        vae = self._base.vae
        slices = self._slices(images.to(vae.dtype, memory_format=torch.channels_last))
        parts = [vae.encode(part).latent_dist for part in slices]
        mean, std = torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts])
        return mean.float() * vae.config.scaling_factor, std.float() * vae.config.scaling_factor

    def _slices(self, batch: Tensor) -> tuple[Tensor, ...]:
        return batch.split(max(1, _AUTOENCODER_PIXELS // self.image_size**2))

    def encode(self, images: Tensor) -> Tensor:
        return self._posterior(images)[0]

    def decode(self, latents: Tensor) -> Tensor:
        vae = self._base.vae
        slices = self._slices((latents / vae.config.scaling_factor).to(vae.dtype))
        return torch.cat([vae.decode(part).sample.float() for part in slices])

    def predict(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        if self._adapter and self.unet.active_adapters() != [self._adapter]:
            self.unet.set_adapter(self._adapter)
        prompt = self._base.empty_prompt.expand(len(noisy), -1, -1)
        with self.hardware.autocast():
            return self.unet(noisy.contiguous(memory_format=torch.channels_last), timesteps, prompt).sample.float()

    def clean_samples(self, pixels: PixelSource, count: int, folder: Path) -> Callable[[np.ndarray], Tensor]:
        """Each image is encoded once, and its posterior is sampled afresh at every use."""
        path, device = folder / "latents.safetensors", self.hardware.device
        if not path.exists():
            parts = []
            for numbers in np.split(np.arange(count), range(self.batch_size, count, self.batch_size)):
                interruption.check()
                parts.append(torch.stack(self._posterior(signed(pixels(numbers).to(device)))).cpu())
            save_tree(path, {"posterior": torch.cat(parts, dim=1)})
        posterior = load_tree(path)["posterior"]

        def sample(numbers: np.ndarray) -> Tensor:
            mean, std = posterior[:, numbers].to(device, non_blocking=device.type == "cuda")
            return mean + std * torch.randn_like(std)

        return sample

    def save(self, folder: Path) -> None:
        unet = self.unet.to(memory_format=torch.contiguous_format)
        if not self._adapter:
            unet.save_pretrained(folder / "unet")
            return
        from diffusers.loaders import StableDiffusionLoraLoaderMixin
        from peft.utils import get_peft_model_state_dict

        StableDiffusionLoraLoaderMixin.save_lora_weights(
            folder, get_peft_model_state_dict(unet, adapter_name=self._adapter)
        )


def _load_part(kind: Any, folder: Path, part: str) -> Any:
    """In fp32, whatever the files hold."""
    variant = weights_variant(folder, f"{part}/")
    return kind.from_pretrained(folder, subfolder=part, use_safetensors=True, variant=variant).float()


def _load_unet(model: str) -> Any:
    return _load_part(UNet2DConditionModel, denoiser_folder(model), "unet")


def new_stable_diffusion(settings: StableDiffusionSettings, hardware: Hardware) -> StableDiffusion:
    unet, adapter = _load_unet(settings.pretrained), None
    if settings.lora_rank:
        from peft import LoraConfig

        adapter = "source"
        config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_rank, target_modules=_LORA_TARGETS)
        unet.requires_grad_(False).add_adapter(config, adapter)
    streamline(unet.to(hardware.device, memory_format=torch.channels_last))
    return StableDiffusion(_Base.load(settings.pretrained, hardware), unet, settings.image_size, hardware, adapter)


def load_stable_diffusion(
    settings: StableDiffusionSettings, models: Mapping[str, str], hardware: Hardware
) -> dict[str, Denoiser]:
    """Each model is a LoRA, a fine-tuned `unet/`, or a whole pipeline. All LoRAs share one U-Net."""
    bases: dict[str, _Base] = {}
    shared_unet = None
    denoisers: dict[str, StableDiffusion] = {}
    for number, (name, model) in enumerate(models.items()):
        folder = denoiser_folder(model)
        is_lora, is_pipeline = (folder / LORA_FILE).exists(), (folder / "vae").is_dir()
        base = model if is_pipeline and not is_lora else settings.pretrained
        if base not in bases:
            bases[base] = _Base.load(base, hardware)
        adapter = f"source{number}" if is_lora else None
        if is_lora:
            unet = shared_unet = shared_unet or _load_unet(settings.pretrained)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")  # Several adapters are the point.
                unet.load_lora_adapter(str(folder), prefix="unet", weight_name=LORA_FILE, adapter_name=adapter)
        else:
            unet = _load_unet(model)
        denoisers[name] = StableDiffusion(
            bases[base], for_inference(unet, hardware), settings.image_size, hardware, adapter
        )
    for denoiser in denoisers.values():
        streamline(denoiser.unet)
    return dict(denoisers)
