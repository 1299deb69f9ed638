"""Shi et al., Gradient Matching for Domain Generalization, ICLR 2022."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, choice


@ALGORITHMS.register
class Fish(Algorithm):
    space: ClassVar[Space] = {"meta_lr": Hparam(0.5, choice(0.05, 0.1, 0.5))}
    replayable = True
    acts_on = "logits"

    def train_step(self, batch: Batch) -> Logs:
        weights = [tensor for tensor in self.weights().values() if tensor.is_floating_point()]
        start = [tensor.clone() for tensor in weights]
        for x, y in batch.split():
            loss = self.risk(x, y)
            self.descend(loss)
        torch._foreach_lerp_(weights, start, 1 - self.hparams["meta_lr"])
        return {"loss": loss}
