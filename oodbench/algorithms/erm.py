"""Empirical risk minimisation. Vapnik, Statistical Learning Theory, 1998."""

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective


@ALGORITHMS.register
class ERM(Algorithm):
    replayable = True
    acts_on = "logits"

    def objective(self, batch: Batch) -> Objective:
        loss = self.risk(batch.x, batch.y)
        return loss, {"loss": loss}
