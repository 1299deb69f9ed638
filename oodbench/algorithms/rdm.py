"""Nguyen et al., Domain Generalisation via Risk Distribution Matching, WACV 2024."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import torch
from oodbench.datasets import Dataset
from oodbench.hparams import Hparam, Space, uniform

_GAMMAS = (0.0001, *penalties.MMD_GAMMAS)


@ALGORITHMS.register
class RDM(Algorithm):
    space: ClassVar[Space] = {
        "rdm_lambda": Hparam(5.0, uniform(0.1, 10)),
        "rdm_penalty_anneal_iters": Hparam(1500, uniform(800, 2700)),
        "variance_weight": Hparam(0.004, uniform(0.001, 0.007)),
        "rdm_lr": Hparam(1.5e-5, uniform(8e-6, 2e-5)),
    }
    min_domains = 2
    min_batch_size = 2
    tolerates_bf16 = False  # Its narrowest kernel resolves losses more finely than a bf16 backbone gives them.
    acts_on = "logits"

    @classmethod
    def search_space(cls, dataset: Dataset) -> Space:
        space = dict(super().search_space(dataset))
        if not dataset.small_images:
            space["batch_size"] = Hparam(88, uniform(70, 100))
        if dataset.name in ("PACS", "TerraIncognita"):
            space["rdm_lambda"] = Hparam(5.0, uniform(1, 10))
        if dataset.name in ("TerraIncognita", "OfficeHome", "DomainNet"):
            space["variance_weight"] = Hparam(0.0)
        if dataset.name in ("TerraIncognita", "DomainNet"):
            space["batch_size"] = Hparam(40, uniform(30, 60))
        if dataset.name == "DomainNet":
            space["rdm_lambda"] = Hparam(0.5, uniform(0.1, 1))
            space["rdm_penalty_anneal_iters"] = Hparam(2400, uniform(1500, 3000))
        return space

    def objective(self, batch: Batch) -> Objective:
        losses = self.label_loss(self.forward(batch.x)[1], batch.y, reduction="none")
        by_domain = batch.by_domain(losses)
        worst = by_domain.index_select(0, by_domain.mean(dim=1).argmax(keepdim=True))[0]
        groups = torch.cat([torch.zeros_like(worst), torch.ones_like(losses)]).long()
        matching = penalties.mmd(torch.cat([worst, losses])[:, None], groups, 2, _GAMMAS)
        variance = worst.var() + losses.var()
        penalty = self.hparams["rdm_lambda"] * matching + self.hparams["variance_weight"] * variance
        weight = self.annealed(self.hparams["rdm_penalty_anneal_iters"], 0, 1, new_lr=self.hparams["rdm_lr"])
        loss = losses.mean() + weight * penalty
        return loss, {
            "update_count": losses.new_full((), self.step + 1),
            "total_loss": loss,
            "erm_loss": losses.mean(),
            "matching_penalty": matching,
            "variance_penalty": variance,
            "rdm_lambda": losses.new_full((), self.hparams["rdm_lambda"]),
        }
