"""Arjovsky et al., Invariant Risk Minimization, 2019."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.algorithms.compatibility import HARD_LABELS
from oodbench.core.deferred import F
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class IRM(Algorithm):
    space: ClassVar[Space] = {
        "irm_lambda": Hparam(1e2, log10_uniform(-1, 5)),
        "irm_penalty_anneal_iters": Hparam(500, log10_uniform(0, 4)),
    }
    min_batch_size = 2
    replayable = True
    acts_on = "logits"
    refuses: ClassVar[dict[str, str]] = HARD_LABELS

    def irm_weight(self) -> float:
        return self.annealed(self.hparams["irm_penalty_anneal_iters"], 1.0, self.hparams["irm_lambda"])

    def objective(self, batch: Batch) -> Objective:
        _, logits = self.forward(batch.x)
        risk = F.cross_entropy(logits, batch.y)
        penalty = penalties.irm(batch, logits)
        loss = risk + self.irm_weight() * penalty
        return loss, {"loss": loss, "nll": risk, "penalty": penalty}
