"""Sun and Saenko, Deep CORAL: Correlation Alignment for Deep Domain Adaptation, 2016."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class CORAL(Algorithm):
    space: ClassVar[Space] = {"mmd_gamma": Hparam(1.0, log10_uniform(-1, 1))}
    min_batch_size = 2
    replayable = True
    acts_on = "features"
    uses_unlabeled = True

    def distance(self, features: torch.Tensor, groups: torch.Tensor, n_groups: int) -> torch.Tensor:
        return penalties.coral(features, groups, n_groups)

    def penalty(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        return self.distance(features, batch.domains, batch.n_domains)

    def objective(self, batch: Batch) -> Objective:
        if batch.unlabeled is None or not self.uses_unlabeled:
            features, logits = self.forward(batch.x)
            penalty = self.penalty(batch, features)
        else:  # Each test domain is one more to align.
            features, logits = self.forward(torch.cat([batch.x, batch.unlabeled]))
            size = len(batch.y) // batch.n_domains
            groups = torch.arange(len(features), device=features.device) // size
            logits, penalty = logits[: len(batch.y)], self.distance(features, groups, len(features) // size)
        risk = self.label_loss(logits, batch.y)
        return risk + self.hparams["mmd_gamma"] * penalty, {"loss": risk, "penalty": penalty}
