"""A control for DSI's aligned heads: the image in grey, with a head that is refitted on grey training images."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import Field

from oodbench.core.deferred import torch
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS, Fitted, Method
from oodbench.posthoc.images import Images, Source, View

if TYPE_CHECKING:
    from oodbench.training.combined import Network

_LUMA = (0.299, 0.587, 0.114)
"""ITU-R BT.601."""


def in_grey(images: torch.Tensor) -> torch.Tensor:
    channels = images.shape[1]
    weights = images.new_tensor(_LUMA if channels == len(_LUMA) else [1 / channels] * channels)
    return (images * weights.view(-1, 1, 1)).sum(dim=1, keepdim=True).repeat(1, channels, 1, 1)


GREY = View("grey", in_grey)


@METHODS.register
class Grey(Method):
    registry_name = "grey"

    class Setting(Settings):
        images: int = Field(1024, ge=2)
        """That the head is fitted on, in equal shares from the training domains."""
        with_original: bool = True

    def fit(self, setting: Any, source: Source) -> Fitted:
        from oodbench.dsi.alignment import Head

        share = -(-setting.images // len(source.images))
        outputs = [self.outputs(replace(own, indices=own.indices[:share]), GREY) for own in source.images if len(own)]
        labels = torch.cat([torch.from_numpy(own[:share]) for own in source.labels])
        return vars(Head.fit(outputs, labels))

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        from oodbench.dsi.alignment import Head

        grey = Head(**self.fitted(setting))(*self.outputs(images, GREY))
        return (grey + self.plain_logits(images)) / 2 if setting.with_original else grey

    def network(self, setting: Any) -> Network:
        from oodbench.dsi.alignment import AlignedNetwork, Head

        return AlignedNetwork(self.model, in_grey, Head(**self.fitted(setting)), setting.with_original)
