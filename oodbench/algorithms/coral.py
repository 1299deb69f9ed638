"""Sun and Saenko, Deep CORAL: Correlation Alignment for Deep Domain Adaptation, 2016."""

from __future__ import annotations

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import F, torch
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class CORAL(Algorithm):
    space: ClassVar[Space] = {"mmd_gamma": Hparam(1.0, log10_uniform(-1, 1))}
    min_batch_size = 2
    replayable = True

    def distance(self, features: torch.Tensor, groups: torch.Tensor, n_groups: int) -> torch.Tensor:
        return penalties.coral(features, groups, n_groups)

    def penalty(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        return self.distance(features, batch.domains, batch.n_domains)

    def objective(self, batch: Batch) -> Objective:
        features, logits = self.forward(batch.x)
        risk = F.cross_entropy(logits, batch.y)
        penalty = self.penalty(batch, features)
        return risk + self.hparams["mmd_gamma"] * penalty, {"loss": risk, "penalty": penalty}
