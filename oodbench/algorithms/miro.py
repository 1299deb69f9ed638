"""Cha et al., Domain Generalization by Mutual-Information Regularization with Pre-trained Models, ECCV 2022."""

import copy
import math
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import F, nn, torch
from oodbench.hparams import Hparam, Space, choice

_INITIAL_VARIANCE = 0.1
_MIN_VARIANCE = 1e-5


@ALGORITHMS.register
class MIRO(Algorithm):
    """Keeps each stage's feature maps near the pretrained ones, with a learnt variance per channel."""

    space: ClassVar[Space] = {"ld": Hparam(0.1, choice(1.0, 0.1, 0.01, 0.001)), "lr_mult": Hparam(10.0)}
    replayable = True
    n_backbones = 2
    acts_on = "maps"

    def build(self) -> None:
        self.featurizer.compiled = False  # Compiled code would not call the hooks.
        self.pretrained = copy.deepcopy(self.featurizer).requires_grad_(False).eval()
        start = math.log(math.expm1(_INITIAL_VARIANCE - _MIN_VARIANCE))
        self.raw_variances = nn.ParameterList(torch.full((width,), start) for width in self.featurizer.stage_widths)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        variances = set(self.raw_variances)
        optimizer = self.adam(parameter for parameter in parameters if parameter not in variances)
        optimizer.add_param_group({"params": [*self.raw_variances], "lr": self.hparams["lr"] * self.hparams["lr_mult"]})
        return optimizer

    def objective(self, batch: Batch) -> Objective:
        targets: dict[int, torch.Tensor] = {}

        def keep(stage: int, maps: torch.Tensor) -> None:
            targets[stage] = maps.clone()  # Some backbones go on to change a stage's output in place.

        with torch.no_grad(), self.pretrained.hooked(keep):
            self.pretrained(batch.x)
        terms = []

        def compare(stage: int, maps: torch.Tensor) -> None:
            variance = F.softplus(self.raw_variances[stage]) + _MIN_VARIANCE
            squared_error = (maps - targets.pop(stage)).square().mean(dim=(0, 2), dtype=variance.dtype)
            terms.append((squared_error / variance + variance.log()).mean() / 2)

        with self.featurizer.hooked(compare):
            risk = self.risk(batch.x, batch.y)
        penalty = torch.stack(terms).sum()
        loss = risk + self.hparams["ld"] * penalty
        return loss, {"loss": loss, "reg_loss": penalty}
