"""Spectral decoupling. Pezeshki et al., Gradient Starvation, NeurIPS 2021."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class SD(Algorithm):
    space: ClassVar[Space] = {"sd_reg": Hparam(0.1, log10_uniform(-5, -1))}
    replayable = True
    acts_on = "logits"

    def objective(self, batch: Batch) -> Objective:
        _, logits = self.forward(batch.x)
        risk = self.label_loss(logits, batch.y)
        penalty = logits.square().mean()
        return risk + self.hparams["sd_reg"] * penalty, {"loss": risk, "penalty": penalty}
