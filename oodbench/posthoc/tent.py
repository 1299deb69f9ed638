"""Wang et al., Tent: Fully Test-Time Adaptation by Entropy Minimization, ICLR 2021."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.hparams import Hparams
from oodbench.posthoc.adapting import STREAM_BATCH, entropy, layers, stream
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images
from oodbench.posthoc.suitability import lacks_any_norm

if TYPE_CHECKING:
    from oodbench.training.models import Classifier


@METHODS.register
class Tent(Method):
    registry_name = "tent"
    sees = "stream"

    class Setting(Settings):
        lr: float = Field(1e-3, ge=0)
        """At 0 only BatchNorm's statistics change, to each batch's own."""
        steps: int = Field(1, ge=1, le=100)
        batch_size: int = Field(STREAM_BATCH, ge=2)

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        for backbone in (draw["backbone"] for draw in draws if lacks_any_norm(draw["backbone"])):
            raise _without_norms(backbone)

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        model = self.copy()
        optimizer = torch.optim.Adam(_unfrozen_norms(model), setting.lr)
        predicted = []
        for batch in stream(images, setting.batch_size, model):
            for _ in range(setting.steps):
                with torch.set_grad_enabled(setting.lr > 0):
                    logits = model.algorithm.infer(batch)[1]
                    if setting.lr:
                        entropy(logits).mean().backward()
                        optimizer.step()
                        optimizer.zero_grad()
            predicted.append(logits.detach().cpu())
        return torch.cat(predicted)


def _unfrozen_norms(model: Classifier) -> list[nn.Parameter]:
    """The scales and shifts of the backbone's BatchNorm, or where it has none, of its other normalisation."""
    model.algorithm.modules().requires_grad_(False)
    batch_norm = nn.modules.batchnorm._BatchNorm
    norms = layers(model, batch_norm)
    for norm in norms:
        # Without stored statistics it uses the batch's, and no longer counts as folded.
        norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    if not any(isinstance(layer, batch_norm) for layer in model.algorithm.featurizer.backbone.modules()):
        norms += layers(model, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
    if not (parameters := [parameter.requires_grad_() for norm in norms for parameter in norm.parameters(False)]):
        raise _without_norms(model.blueprint.hparams["backbone"])
    return parameters


def _without_norms(backbone: str) -> UserError:
    return UserError(f"tent trains BatchNorm, LayerNorm or GroupNorm, and {backbone} has none of them")
