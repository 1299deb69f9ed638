"""Sagawa et al., Distributionally Robust Neural Networks for Group Shifts, ICLR 2020."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, log10_uniform


@ALGORITHMS.register
class GroupDRO(Algorithm):
    space: ClassVar[Space] = {"groupdro_eta": Hparam(1e-2, log10_uniform(-3, -1))}
    replayable = True
    acts_on = "logits"

    def build(self) -> None:
        # As logarithms, so that a large step neither overflows nor drops a domain for good.
        self.log_q = torch.zeros(self.task.n_domains)

    @property
    def q(self) -> torch.Tensor:
        return self.log_q.softmax(dim=0)

    def objective(self, batch: Batch) -> Objective:
        risks = self.domain_risks(batch, self.forward(batch.x)[1])
        raised = batch.own_rows(self.log_q) + self.hparams["groupdro_eta"] * risks.detach()
        self.log_q = batch.with_own_rows(self.log_q, raised).log_softmax(dim=0)
        loss = risks @ batch.own_rows(self.log_q).softmax(dim=0)
        return loss, {"loss": loss}
