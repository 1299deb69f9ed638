"""Zhou et al., Domain Generalization with MixStyle, ICLR 2021."""

from functools import partial
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space

_EPSILON = 1e-6
_MIXED_STAGES = (1, 2, 3)


@ALGORITHMS.register
class MixStyle(Algorithm):
    """Mixes each image's channel statistics with another's, after the first three stages past the stem."""

    space: ClassVar[Space] = {"mixstyle_p": Hparam(0.5, maximum=1), "mixstyle_alpha": Hparam(0.1, minimum=1e-6)}
    acts_on = "maps"

    def objective(self, batch: Batch) -> Objective:
        with self.featurizer.hooked(partial(self._maybe_mix, batch)):
            loss = self.risk(batch.x, batch.y)
        return loss, {"loss": loss}

    def _maybe_mix(self, batch: Batch, stage: int, maps: torch.Tensor) -> torch.Tensor | None:
        # The last stage is pooled into the features, so its statistics carry the label.
        has_style = stage < len(self.featurizer.stage_widths) - 1 and maps.shape[2] > 1
        if stage not in _MIXED_STAGES or not has_style or batch.random.random() >= self.hparams["mixstyle_p"]:
            return None
        alpha = self.hparams["mixstyle_alpha"]
        shares = batch.tensor(batch.random.beta(alpha, alpha, len(maps)))
        return mix_styles(maps.to(shares.dtype), shares, batch.tensor(batch.random.permutation(len(maps))))


def mix_styles(maps: torch.Tensor, own_shares: torch.Tensor, partners: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(maps.detach(), dim=2, keepdim=True)
    spread, shares = (variance + _EPSILON).sqrt(), own_shares[:, None, None]
    scale = spread[partners].lerp(spread, shares) / spread
    return torch.addcmul(mean[partners].lerp(mean, shares) - mean * scale, maps, scale)
