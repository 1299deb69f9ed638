"""Huang et al., Self-Challenging Improves Cross-Domain Generalization, ECCV 2020."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, uniform


@ALGORITHMS.register
class RSC(Algorithm):
    space: ClassVar[Space] = {
        "rsc_f_drop_factor": Hparam(1 / 3, uniform(0, 0.5), maximum=1),
        "rsc_b_drop_factor": Hparam(1 / 3, uniform(0, 0.5), maximum=1),
    }
    replayable = True
    acts_on = "logits"

    def objective(self, batch: Batch) -> Objective:
        features = self.featurizer(batch.x)
        loss = self.label_loss(self.classifier(features * self._kept(features.detach(), batch.y)), batch.y)
        return loss, {"loss": loss}

    def _kept(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.classifier(features.requires_grad_())
        (slopes,) = torch.autograd.grad(logits.gather(1, labels[:, None]).sum(), features)
        with torch.no_grad():
            weak = slopes < slopes.quantile(1 - self.hparams["rsc_f_drop_factor"], dim=1, keepdim=True)
            change = logits.softmax(dim=1) - self.classifier(features * weak).softmax(dim=1)
            drop = change.gather(1, labels[:, None])
            return weak | (drop < drop.quantile(1 - self.hparams["rsc_b_drop_factor"]))
