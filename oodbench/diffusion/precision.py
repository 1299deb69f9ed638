"""Stable Diffusion needs half precision to fit a 16 GB card, and such cards often lack bf16."""

from dataclasses import dataclass

import torch

from oodbench.compute.hardware import Hardware, choose_hardware
from oodbench.diffusion.settings import DenoiserSettings


@dataclass(frozen=True)
class Float16(Hardware):
    @property
    def precision(self) -> str:
        return "fp16"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.float16)


def denoiser_hardware(settings: DenoiserSettings, precision: str) -> Hardware:
    hardware = choose_hardware(precision)
    lacks_bf16 = precision == "auto" and hardware.device.type == "cuda" and not hardware.bf16
    return Float16(**vars(hardware)) if lacks_bf16 and settings.kind == "stable_diffusion" else hardware


def weights_dtype(hardware: Hardware) -> torch.dtype:
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[hardware.precision]
