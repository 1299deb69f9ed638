"""ERM with a penalty on the spread of the domains' risks."""

import torch

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.hparams import Hparam, log10_uniform


@ALGORITHMS.register
class RiskRange(Algorithm):
    space = {"range_weight": Hparam(1.0, log10_uniform(-1, 1))}  # the default, and the search range
    min_domains = 2

    def objective(self, batch):
        _features, logits = self.forward(batch.x)
        risks = batch.risks(logits)  # one cross-entropy per training domain
        penalty = torch.max(risks) - torch.min(risks)
        loss = risks.mean() + self.hparams["range_weight"] * penalty
        return loss, {"loss": loss, "penalty": penalty}  # what to minimise, and what to log
