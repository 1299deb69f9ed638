"""Wortsman et al., Robust Fine-Tuning of Zero-Shot Models, CVPR 2022."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.hparams import Hparams
from oodbench.posthoc.averaging import Averaging
from oodbench.posthoc.base import METHODS

if TYPE_CHECKING:
    from oodbench.training.models import Classifier


@METHODS.register
class WiSEFT(Averaging):
    registry_name = "wise_ft"

    class Setting(Settings):
        alpha: float = Field(0.5, ge=0, le=1)
        """0 is the zero-shot model, and 1 the trained one."""

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        super().check(setting, algorithm, draws)
        if any(draw["head_init"] != "zero_shot" for draw in draws):
            raise UserError("wise_ft needs head_init = 'zero_shot': a random head gives it no model to return to")
        if any(draw["tuning"] == "adapter" for draw in draws):
            raise UserError("wise_ft cannot take an adapter back to the zero-shot model, as it starts at random")

    def averaged(self, setting: Any) -> Classifier:
        model = self.start_from(self.members[0])
        zero_shot = model.blueprint.build(cache_dir=self.passes.cache_dir if self.passes else None)
        model.algorithm.load_weights(zero_shot.weights())
        self.blend(model, self.members[0], setting.alpha)
        return model
