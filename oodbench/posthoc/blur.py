"""A Gaussian blur: the cheapest way to remove fine detail, and so a control for DSI."""

from functools import partial
from typing import Any

from pydantic import Field

from oodbench.core.deferred import F, torch
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS
from oodbench.posthoc.images import PLAIN, View
from oodbench.posthoc.views import Viewing

_SIGMAS_TO_THE_EDGE = 4


@METHODS.register
class Blur(Viewing):
    registry_name = "blur"

    class Setting(Settings):
        sigma: float = Field(1.0, ge=0, le=64)
        """In pixels of the model's input. At 0 the image stays as it is."""
        with_original: bool = False

    def views(self, setting: Any) -> list[View]:
        if not setting.sigma:
            return [PLAIN]
        return [View(f"sigma {setting.sigma}", partial(blurred, setting.sigma)), *[PLAIN] * setting.with_original]


def blurred(sigma: float, images: torch.Tensor) -> torch.Tensor:
    """The border's pixels are repeated outwards."""
    radius, channels = round(_SIGMAS_TO_THE_EDGE * sigma), images.shape[1]
    offsets = torch.arange(-radius, radius + 1, dtype=images.dtype, device=images.device)
    row = (-0.5 * (offsets / sigma) ** 2).softmax(dim=0).repeat(channels, 1, 1, 1)
    padded = F.pad(images, [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, row, groups=channels), row.transpose(2, 3), groups=channels)
