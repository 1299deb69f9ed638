"""Averaging the class probabilities of an image's mirror and crops."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from oodbench.core.deferred import F, torch
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import PLAIN, Images, View

if TYPE_CHECKING:
    from oodbench.training.combined import Network

_CROP = 224 / 256
_PLACES = ((0.0, 0.0), (0.0, 1.0), (1.0, 0.0), (1.0, 1.0), (0.5, 0.5))
"""How far down and to the right each crop lies: the corners, and the centre."""


class Viewing(Method):
    """The base of methods that show the picked model fixed views of each image."""

    def views(self, setting: Any) -> list[View]:
        raise NotImplementedError

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        return mean_probability(torch.stack([self.outputs(images, view).logits for view in self.views(setting)]))

    def network(self, setting: Any) -> Network:
        from oodbench.training.combined import Network

        return Network([self.model], [view.apply for view in self.views(setting)], mean_probability)


def mean_probability(logits: torch.Tensor) -> torch.Tensor:
    """From [view, image, class] to the logits of the views' mean."""
    return logits[0] if len(logits) == 1 else logits.log_softmax(dim=2).logsumexp(dim=0) - math.log(len(logits))


@METHODS.register
class Views(Viewing):
    registry_name = "views"

    class Setting(Settings):
        flip: bool = True
        crops: bool = False

    def views(self, setting: Any) -> list[View]:
        views = [View(f"crop {place}", partial(_cropped, place)) for place in _PLACES] if setting.crops else [PLAIN]
        return views + [View(f"mirrored {view.name}", partial(_mirrored, view)) for view in views if setting.flip]


def _mirrored(view: View, images: torch.Tensor) -> torch.Tensor:
    return view.apply(images).flip(3)


def _cropped(place: tuple[float, float], images: torch.Tensor) -> torch.Tensor:
    side = images.shape[3]
    size = round(side * _CROP)
    top, left = (round(share * (side - size)) for share in place)
    return F.interpolate(images[:, :, top : top + size, left : left + size], (side, side), mode="bilinear")
