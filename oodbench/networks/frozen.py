"""A backbone that never trains. It is built when the first image arrives, and shared within the process."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from oodbench.core.errors import UserError
from oodbench.networks.backbones import Backbone, create_backbone, features_of
from oodbench.networks.folding import fold_for_good
from oodbench.networks.weights import initial_weights

_CPU_PIXELS = 16 * 224**2
"""So many pixels at a time keep a CPU's matrix products large, and its feature maps near its cache."""


@dataclass(frozen=True)
class FrozenBackbone:
    name: str
    pretrained: bool
    channels: int
    image_size: int
    checksum: str | None

    def create(self) -> Backbone:
        """Without pretrained weights, every run gets the same random ones."""
        if initial_weights(self.name, self.pretrained, None) != self.checksum:
            raise UserError(f"the weights of {self.name} changed while they were in use; launch again")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            backbone = create_backbone(self.name, self.pretrained, self.channels, self.image_size)
        backbone.network.eval().requires_grad_(False)
        return backbone

    def embed(self, images: Tensor, bf16: bool) -> Tensor:
        backbone = _streamlined(self, images.device, torch.bfloat16 if bf16 else images.dtype)
        if images.is_cuda:
            return features_of(backbone, images, bf16)
        batches = images.split(max(1, _CPU_PIXELS // self.image_size**2))
        return torch.cat([features_of(backbone, batch, bf16) for batch in batches])


@lru_cache(maxsize=2)
def _streamlined(frozen: FrozenBackbone, device: torch.device, dtype: torch.dtype) -> Backbone:
    with torch.inference_mode(False), torch.no_grad():  # It outlives whichever mode its first caller is in.
        network, mean, std = frozen.create()
        fold_for_good(network)
        network.to(device, torch.float32 if dtype == torch.bfloat16 else dtype)
        for module in network.modules():  # Autocast would convert these again for every batch.
            for name, parameter in module.named_parameters(recurse=False):
                if type(module) in (nn.Linear, nn.Conv2d) or name.startswith("in_proj_"):
                    parameter.data = parameter.data.to(dtype)
        return Backbone(network, mean.to(device), std.to(device))
