"""Li et al., Revisiting Batch Normalization for Practical Domain Adaptation, 2016."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.hparams import Hparams
from oodbench.posthoc.adapting import STREAM_BATCH, layers, stream
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images
from oodbench.posthoc.passes import infer
from oodbench.posthoc.suitability import lacks_batch_norm


@METHODS.register
class AdaBN(Method):
    """One pass replaces BatchNorm's statistics with the stream's, and a second predicts with them."""

    registry_name = "adabn"
    sees = "stream"

    class Setting(Settings):
        batch_size: int = Field(STREAM_BATCH, ge=2)

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        for backbone in (draw["backbone"] for draw in draws if lacks_batch_norm(draw["backbone"])):
            raise _without_batch_norm(backbone)

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        model, seen = self.copy(), 0
        if not (norms := layers(model, nn.modules.batchnorm._BatchNorm)):
            raise _without_batch_norm(model.blueprint.hparams["backbone"])
        for batch in stream(images, setting.batch_size, model):
            seen += len(batch)
            for norm in norms:
                norm.training, norm.momentum = True, len(batch) / seen  # Every image weighs the same.
            with torch.no_grad():
                model.algorithm.infer(batch)
        for norm in norms:
            norm.training = False
        return infer(model, images).logits


def _without_batch_norm(backbone: str) -> UserError:
    return UserError(f"adabn needs BatchNorm, and {backbone} has none")
