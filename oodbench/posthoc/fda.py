"""Yang and Soatto, FDA: Fourier Domain Adaptation for Semantic Segmentation, CVPR 2020.

The authors restyle training images. Here a test image gets the low-frequency amplitudes of a training image.
"""

import math
import zlib
from typing import Any

from pydantic import Field

from oodbench.core.deferred import torch
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS, Fitted, Method
from oodbench.posthoc.images import Images, Source


@METHODS.register
class FDA(Method):
    registry_name = "fda"

    class Setting(Settings):
        beta: float = Field(0.01, ge=0, lt=0.5)
        references: int = Field(16, ge=1, le=1024)
        """From each training domain."""

    def fit(self, setting: Any, source: Source) -> Fitted:
        cpu = torch.device("cpu")
        references = torch.cat([next(own.batches(setting.references, cpu)) for own in source.images if len(own)])
        return {"amplitudes": low_amplitudes(references, setting.beta)}

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        from oodbench.training.evaluation import EVALUATION_BATCH

        # This is no cached view: the references differ by trial and target, so nothing could share it.
        amplitudes, batches = self.fitted(setting)["amplitudes"], images.batches(EVALUATION_BATCH, self.model.device)
        return torch.cat([self.model(_restyled(amplitudes, batch)).cpu() for batch in batches])


def _restyled(amplitudes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """An image's own pixels pick its reference, so that the other images do not matter."""
    pixels = images.mul(255).round().byte().cpu().numpy()
    picks = [zlib.crc32(image.tobytes()) % len(amplitudes) for image in pixels]
    return with_amplitudes(images, amplitudes[picks].to(images.device)).clamp(0, 1)


def low_amplitudes(images: torch.Tensor, beta: float) -> torch.Tensor:
    band = _band(math.floor(beta * images.shape[3]))
    return torch.fft.fft2(images)[..., band[:, None], band].abs()


def with_amplitudes(images: torch.Tensor, amplitudes: torch.Tensor) -> torch.Tensor:
    band, spectra = _band(amplitudes.shape[3] // 2), torch.fft.fft2(images)
    spectra[..., band[:, None], band] = torch.polar(amplitudes, spectra[..., band[:, None], band].angle())
    return torch.fft.ifft2(spectra).real


def _band(highest: int) -> torch.Tensor:
    """An unshifted spectrum has its negative frequencies at the end, as negative indices do."""
    return torch.arange(-highest, highest + 1)
