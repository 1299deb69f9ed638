"""Rame, Dancette and Cord, Fishr: Invariant Gradient Variances, ICML 2022."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.algorithms.compatibility import HARD_LABELS
from oodbench.core.deferred import F, torch
from oodbench.hparams import Hparam, Space, log10_uniform, uniform


@ALGORITHMS.register
class Fishr(Algorithm):
    space: ClassVar[Space] = {
        "lambda": Hparam(1000.0, log10_uniform(1, 4)),
        "penalty_anneal_iters": Hparam(1500, uniform(0, 5000)),
        "ema": Hparam(0.95, uniform(0.90, 0.99), maximum=0.9999),
    }
    linear_head_only = True
    replayable = True
    acts_on = "logits"
    refuses: ClassVar[dict[str, str]] = HARD_LABELS

    def build(self) -> None:
        self.variances = torch.zeros(self.task.n_domains, self.task.n_classes, self.n_features + 1)

    def objective(self, batch: Batch) -> Objective:
        features, logits = self.forward(batch.x)
        # A sample's gradient for a linear head is the outer product of these two.
        errors = batch.by_domain(penalties.logit_gradients(logits, batch.y)).mT
        inputs = batch.by_domain(F.pad(features, (0, 1), value=1))
        n = inputs.shape[1]
        variances = errors.square() @ inputs.square() / n - (errors @ inputs / n).square()
        ema = self.hparams["ema"]
        averaged = ema * batch.own_rows(self.variances) + (1 - ema) * variances
        self.variances = batch.with_own_rows(self.variances, averaged.detach())
        penalty = ((averaged - averaged.mean(dim=0)) / (1 - ema)).square().mean()
        risk = F.cross_entropy(logits, batch.y)
        loss = risk + self.annealed(self.hparams["penalty_anneal_iters"], 0.0, self.hparams["lambda"]) * penalty
        return loss, {"loss": loss, "nll": risk, "penalty": penalty}
