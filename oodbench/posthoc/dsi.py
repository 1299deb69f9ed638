"""Yu et al., Distribution Shift Inversion for Out-of-Distribution Prediction, CVPR 2023.

Earlier jobs fit the denoisers and classify the transfers, so this only runs the cascade on stored logits.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from oodbench.core.deferred import torch
from oodbench.dsi.options import Options, samples_file
from oodbench.dsi.settings import Cascade
from oodbench.posthoc.base import METHODS, Images, Method

if TYPE_CHECKING:
    from oodbench.dsi.scoring import StoredLogits


@METHODS.register
class DSI(Method):
    registry_name = "dsi"
    stage = "dsi"
    _pictured = ""
    """The name of the test images that the figures show."""

    @classmethod
    def settings(cls, options: Mapping[str, Any], where: str = "") -> list[Cascade]:
        return Options.parse(options, where).settings()

    @cached_property
    def _stored(self) -> StoredLogits:
        from oodbench.dsi.scoring import StoredLogits

        options = Options.parse(self.options)
        return StoredLogits(options, [self.root / options.logit_folder(self.root, self.members[0])])

    def plain_logits(self, images: Images) -> torch.Tensor:
        self._pictured = images.name
        return torch.cat([block.original for block in self._stored.blocks(images.name)])

    def logits(self, images: Images, setting: Cascade) -> torch.Tensor:
        return self._stored.outcome(images.name, setting).logits

    def figures(self, images: Sequence[Images], setting: Cascade) -> dict[str, Any]:
        names = [some.name for some in images]
        is_test = all(some.portion and some.portion.part == "test" for some in images)
        return self._stored.cost(names, setting) | (self._stored.seconds(names, setting) if is_test else {})

    def timed_on(self) -> str | None:
        return self._stored.timed_on

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        options, folder = self._stored.options, self._stored.folders[0].relative_to(self.root)
        variant = options.variant
        record = {"denoiser": variant.denoiser.kind, "sampler": variant.sampler.model_dump(), "sources": options.names}
        paths = {"logits": folder.as_posix(), "samples": (folder / samples_file(self._pictured)).as_posix()}
        return {**record, "align": variant.align_images} if variant.align else record, paths
