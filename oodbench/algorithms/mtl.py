"""Blanchard et al., Domain Generalization by Marginal Transfer Learning, JMLR 2021."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import nn, torch
from oodbench.hparams import Hparam, Space, choice
from oodbench.networks import heads


@ALGORITHMS.register
class MTL(Algorithm):
    """The classifier also sees the domain's mean feature, which at test time is the batch's."""

    space: ClassVar[Space] = {"mtl_ema": Hparam(0.99, choice(0.5, 0.9, 0.99, 1.0), maximum=1)}
    replayable = True
    acts_on = "logits"
    refuses: ClassVar[dict[str, str]] = {"head_init": "its classifier also reads the domain's mean feature"}

    def make_classifier(self) -> nn.Module:
        return heads.classifier(2 * self.n_features, self.task.n_classes, self.hparams["nonlinear_classifier"])

    def build(self) -> None:
        self.embeddings = torch.zeros(self.task.n_domains, self.n_features)

    def objective(self, batch: Batch) -> Objective:
        features = self.featurizer(batch.x)
        embeddings = batch.own_rows(self.embeddings).lerp(
            batch.by_domain(features).mean(dim=1), self.hparams["mtl_ema"]
        )
        self.embeddings = batch.with_own_rows(self.embeddings, embeddings.detach())
        logits = self.classifier(torch.cat([features, embeddings[batch.domains]], dim=1))
        loss = self.domain_risks(batch, logits).sum()
        return loss, {"loss": loss}

    def infer(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.featurizer(x)
        return features, self.classifier(torch.cat([features, features.mean(dim=0).expand_as(features)], dim=1))
