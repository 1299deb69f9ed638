"""Corruptions of test images, with the parameters of ImageNet-C (Hendrycks and Dietterich, ICLR 2019)."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import Field

from oodbench.core.settings import Settings
from oodbench.datasets.cache import Images


def _gaussian_noise(pixels: np.ndarray, deviation: float, random: np.random.Generator) -> np.ndarray:
    return pixels + np.float32(255 * deviation) * random.standard_normal(pixels.shape, np.float32)


def _impulse_noise(pixels: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """Each channel of each pixel is hit on its own, and turns dark or bright with equal odds."""
    draws = random.random(pixels.shape, np.float32)
    return np.where(draws < share, 255 * (draws < share / 2), pixels)


def _gaussian_blur(pixels: np.ndarray, sigma: float, _: np.random.Generator) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    return np.asarray(gaussian_filter(pixels.astype(np.float32), (sigma, sigma, 0), mode="nearest"))


def _jpeg_compression(pixels: np.ndarray, quality: float, _: np.random.Generator) -> np.ndarray:
    def compressed(picture: np.ndarray) -> np.ndarray:
        Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    pictures = [pixels] if pixels.shape[2] == 3 else list(pixels.transpose(2, 0, 1))
    return np.dstack([compressed(picture) for picture in pictures])


def _contrast(pixels: np.ndarray, factor: float, _: np.random.Generator) -> np.ndarray:
    means: np.ndarray = pixels.mean(axis=(0, 1))
    return np.asarray(means + factor * (pixels - means))


_KINDS: dict[str, tuple[Callable[[np.ndarray, float, np.random.Generator], np.ndarray], tuple[float, ...]]] = {
    "gaussian_noise": (_gaussian_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "impulse_noise": (_impulse_noise, (0.03, 0.06, 0.09, 0.17, 0.27)),
    "gaussian_blur": (_gaussian_blur, (1, 2, 3, 4, 6)),
    "jpeg_compression": (_jpeg_compression, (25, 18, 15, 10, 7)),
    "contrast": (_contrast, (0.4, 0.3, 0.2, 0.1, 0.05)),
}
"""Each function, and its parameter at each severity."""


class Corruption(Settings):
    kind: Literal["gaussian_noise", "impulse_noise", "gaussian_blur", "jpeg_compression", "contrast"]
    severity: int = Field(ge=1, le=5)

    def __str__(self) -> str:
        return f"{self.kind}, severity {self.severity}"

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """To one uint8 [height, width, channels] image, whose own pixels seed the noise."""
        corrupt, parameters = _KINDS[self.kind]
        seed = hashlib.blake2b(pixels.tobytes() + str(self).encode(), digest_size=16).digest()
        corrupted = corrupt(pixels, parameters[self.severity - 1], np.random.default_rng(list(seed)))
        return corrupted.round().clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Corrupted:
    """A domain's images, corrupted as they are read."""

    clean: Images
    corruption: Corruption

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        images = np.array(self.clean[indices])
        for image in images:
            image[:] = self.corruption.apply(image)
        return images
