"""Teterwak et al., ERM++: An Improved Baseline for Domain Generalization, 2023."""

import copy
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import nn, torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparam, Hparams, Space, log10_uniform


@ALGORITHMS.register
class ERMPlusPlus(Algorithm):
    """Trains the head alone, then everything, and predicts with a running mean of the weights."""

    space: ClassVar[Space] = {
        "linear_lr": Hparam(5e-5, log10_uniform(-5, -3.5)),
        "linear_steps": Hparam(500),
        "sma_start_iter": Hparam(600),
        "lars": Hparam(False),
    }
    n_backbones = 2
    _DELAYS = ("linear_steps", "sma_start_iter")
    acts_on = "logits"

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        if hparams.get("tuning") == "lp_ft":
            raise UserError("ERMPlusPlus trains its head first anyway; set linear_steps, and tuning = 'full'")
        if hparams.get("tuning") == "adapter" and hparams["head_init"] == "zero_shot":
            raise UserError("ERMPlusPlus starts by training the head, and an adapter's zero-shot head is fixed")
        if hparams["lars"] and hparams.get("optimizer", "adam") != "adam":
            raise UserError("ERMPlusPlus with lars = true has an optimiser of its own, so leave out optimizer")

    def build(self) -> None:
        self.average = copy.deepcopy(nn.Sequential(self.featurizer, self.classifier)).requires_grad_(False)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        if self.hparams["lars"]:
            from timm.optim import Lars

            return Lars(parameters, self.hparams["linear_lr"], 0.9, weight_decay=self.hparams["weight_decay"])
        return self.adam(parameters, lr=self.hparams["linear_lr"])

    def train_step(self, batch: Batch) -> Logs:
        head_only = self.annealed(self.hparams["linear_steps"], 1, 0, new_lr=self.hparams["lr"])
        with torch.set_grad_enabled(not head_only):
            features = self.featurizer(batch.x)
        loss = self.label_loss(self.classifier(features), batch.y)
        self.descend(loss)

        n_averaged = max(1, self.step + 2 - self.hparams["sma_start_iter"])
        with torch.no_grad():
            live: list[torch.Tensor] = [*self.featurizer.parameters(), *self.classifier.parameters()]
            torch._foreach_lerp_(list(self.average.parameters()), live, 1 / n_averaged)
            if not self.hparams["freeze_bn"]:
                self.average(batch.x)  # The mean weights need BatchNorm statistics of their own.
        return {"loss": loss}

    def infer(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        featurizer, classifier = self.average
        features = featurizer(x)
        return features, classifier(features)
