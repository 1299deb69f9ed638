"""The optimal denoiser of a set of training points: their softmax-weighted mean (Karras et al., 2022)."""

from collections.abc import Iterator
from pathlib import Path

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from oodbench.compute.hardware import Hardware
from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.diffusion.denoiser import Denoiser, signed

_FILE = "images.safetensors"
_NEGLIGIBLE_WEIGHT = 1e-9
_VALUES_PER_CHUNK = 2**23


class ExactDenoiser(Denoiser):
    def __init__(self, points: Tensor, hardware: Hardware) -> None:
        """`points` are uint8 images, or floats of any shape."""
        scheduler = DDPMScheduler(prediction_type="sample")
        super().__init__(scheduler.config, points.shape[-1], hardware)
        self._alphas_cumprod = scheduler.alphas_cumprod.to(hardware.device)
        self._points = points.to(hardware.device).flatten(1)
        # Distances come from expanding a square, which keeps its digits only near the origin.
        self._centre = torch.zeros(self._points.shape[1], device=hardware.device)  # `_chunks` subtracts it.
        sums = [chunk.sum(dim=0) for _, chunk in self._chunks(self._points)]
        self._centre = torch.stack(sums).sum(dim=0) / len(points)
        self._half_norms = torch.cat([chunk.square_().sum(dim=1) for _, chunk in self._chunks(self._points)]) / 2

    @property
    def batch_size(self) -> int:
        return 256

    def _chunks(self, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
        size = max(1, _VALUES_PER_CHUNK // points.shape[1])
        for start in range(0, len(points), size):
            chunk = points[start : start + size]
            yield (
                slice(start, start + size),
                (signed(chunk) if chunk.dtype == torch.uint8 else chunk.clone()).sub_(self._centre),
            )

    def predict(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        alpha = self._alphas_cumprod[timesteps].view(-1, 1)
        queries = noisy.flatten(1) / alpha.sqrt() - self._centre
        products = torch.cat([queries @ chunk.T for _, chunk in self._chunks(self._points)], dim=1)
        weights = products.sub_(self._half_norms).mul_(alpha / (1 - alpha)).softmax(dim=1)
        # At DSI's noise levels a few points hold all the weight, which spares most of the second product.
        weights = torch.threshold_(weights, _NEGLIGIBLE_WEIGHT, 0)
        relevant = weights.any(dim=0)
        weights = weights[:, relevant]
        mean = self._centre.expand_as(queries).clone()
        for rows, chunk in self._chunks(self._points[relevant]):
            mean.addmm_(weights[:, rows], chunk)
        return mean.view(noisy.shape)


def save_exact(images: Tensor, folder: Path) -> None:
    save_tree(folder / _FILE, {"images": images})


def load_exact(folder: Path, hardware: Hardware) -> ExactDenoiser:
    return ExactDenoiser(load_tree(folder / _FILE)["images"], hardware)
