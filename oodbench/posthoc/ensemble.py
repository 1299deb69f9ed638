"""The mean logits of a cell's runs, as in Arpit et al., Ensemble of Averages, NeurIPS 2022."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from oodbench.core.deferred import torch
from oodbench.core.settings import Settings
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images

if TYPE_CHECKING:
    from oodbench.training.combined import Network


@METHODS.register
class Ensemble(Method):
    registry_name = "ensemble"
    takes = "cell"

    class Setting(Settings):
        size: int | None = Field(None, ge=1)
        """So many of the runs that the rule ranks highest; by default all."""

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        logits = [self.outputs(images, member=member).logits for member in self.members[: setting.size]]
        return torch.stack(logits).mean(dim=0)

    def network(self, setting: Any) -> Network:
        from oodbench.training.combined import Network

        return Network([self.load(member) for member in self.members[: setting.size]])
