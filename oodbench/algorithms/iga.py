"""Koyama and Yamaguchi, Out-of-Distribution Generalization with Maximal Invariant Predictor, 2020."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class IGA(Algorithm):
    space: ClassVar[Space] = {"penalty": Hparam(1000.0, log10_uniform(1, 5))}
    replayable = True
    acts_on = "logits"

    def build(self) -> None:
        self.featurizer.compiled = False  # Compiled code has no second derivative.

    def objective(self, batch: Batch) -> Objective:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            risks = [self.risk(x, y) for x, y in batch.split()]
        by_parameter = zip(*(self.gradients(risk, create_graph=True) for risk in risks), strict=True)
        spreads = [(stack - stack.detach().mean(dim=0)).square().sum() for stack in map(torch.stack, by_parameter)]
        risk, penalty = torch.stack(risks).mean(), torch.stack(spreads).sum()
        return risk + self.hparams["penalty"] * penalty, {"loss": risk, "penalty": penalty}
