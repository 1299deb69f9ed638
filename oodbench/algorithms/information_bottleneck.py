"""Ahuja et al., Invariance Principle Meets Information Bottleneck, NeurIPS 2021."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.algorithms.irm import IRM
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class IB_ERM(Algorithm):
    space: ClassVar[Space] = {
        "ib_lambda": Hparam(1e2, log10_uniform(-1, 5)),
        "ib_penalty_anneal_iters": Hparam(500, log10_uniform(0, 4)),
    }
    min_batch_size = 2
    replayable = True
    acts_on = "features"

    def objective(self, batch: Batch) -> Objective:
        return self.with_bottleneck(batch, *self.forward(batch.x))

    def with_bottleneck(self, batch: Batch, features: torch.Tensor, logits: torch.Tensor) -> Objective:
        risk = self.label_loss(logits, batch.y)
        penalty = batch.by_domain(features).var(dim=1).mean()
        weight = self.annealed(self.hparams["ib_penalty_anneal_iters"], 0.0, self.hparams["ib_lambda"])
        loss = risk + weight * penalty
        return loss, {"loss": loss, "nll": risk, "IB_penalty": penalty}


@ALGORITHMS.register
class IB_IRM(IB_ERM, IRM):
    space: ClassVar[Space] = {**IB_ERM.space, **IRM.space}
    replayable = True

    def objective(self, batch: Batch) -> Objective:
        features, logits = self.forward(batch.x)
        loss, logs = self.with_bottleneck(batch, features, logits)
        penalty = penalties.irm(batch, logits)
        loss = loss + self.irm_weight() * penalty
        return loss, {**logs, "loss": loss, "IRM_penalty": penalty}
