"""Krueger et al., Out-of-Distribution Generalization via Risk Extrapolation, ICML 2021."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class VREx(Algorithm):
    space: ClassVar[Space] = {
        "vrex_lambda": Hparam(1e1, log10_uniform(-1, 5)),
        "vrex_penalty_anneal_iters": Hparam(500, log10_uniform(0, 4)),
    }
    replayable = True
    acts_on = "logits"

    def objective(self, batch: Batch) -> Objective:
        risks = self.domain_risks(batch, self.forward(batch.x)[1])
        penalty = risks.var(correction=0)
        weight = self.annealed(self.hparams["vrex_penalty_anneal_iters"], 1.0, self.hparams["vrex_lambda"])
        loss = risks.mean() + weight * penalty
        return loss, {"loss": loss, "nll": risks.mean(), "penalty": penalty}
