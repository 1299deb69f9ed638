"""Yan et al., Improve Unsupervised Domain Adaptation with Mixup Training, 2020."""

from typing import Any, ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class Mixup(Algorithm):
    space: ClassVar[Space] = {"mixup_alpha": Hparam(0.2, log10_uniform(-1, 1), minimum=1e-6)}
    replayable = True
    acts_on = "images"

    def draw(self, batch: Batch) -> dict[str, Any]:
        alpha = self.hparams["mixup_alpha"]
        return {
            "domain_order": batch.random.permutation(batch.n_domains),
            "lambdas": batch.random.beta(alpha, alpha, batch.n_domains),
        }

    def objective(self, batch: Batch) -> Objective:
        first, shares = batch.draws["domain_order"], batch.draws["lambdas"]
        second = first.roll(-1)
        x, y = batch.by_domain(batch.x), batch.by_domain(batch.y)
        mixed = x[second].lerp_(x[first], shares.view(-1, *[1] * batch.x.ndim))
        logits = batch.by_domain(self.forward(mixed.flatten(0, 1))[1])
        risk_first, risk_second = (
            self.label_loss(logits.mT, y[domains], reduction="none").mean(dim=1) for domains in (first, second)
        )
        loss = risk_second.lerp(risk_first, shares).mean()
        return loss, {"loss": loss}
