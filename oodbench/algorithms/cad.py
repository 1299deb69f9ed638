"""Ruan, Dubois and Maddison, Optimal Representations for Covariate Shift, ICLR 2022."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import F, nn, torch
from oodbench.hparams import Hparam, Space, choice
from oodbench.networks import heads

_BASE_TEMPERATURE = 0.07
_PROJECTED_WIDTH = 128


@ALGORITHMS.register
class CAD(Algorithm):
    space: ClassVar[Space] = {
        "lmbda": Hparam(0.1, choice(1e-4, 1e-3, 1e-2, 1e-1, 1.0, 1e1, 1e2)),
        "temperature": Hparam(0.1, choice(0.05, 0.1), minimum=1e-6),
        "is_normalized": Hparam(False),
        "is_project": Hparam(False),
        "is_flipped": Hparam(True),
    }
    replayable = True
    acts_on = "features"

    def build(self) -> None:
        widths = [self.n_features, self.n_features, _PROJECTED_WIDTH]
        self.projector = heads.mlp(widths) if self.hparams["is_project"] else nn.Identity()

    def row_sets(self, batch: Batch, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each row's numerator and denominator sets, and whether the row counts."""
        others = penalties.other_rows(batch)
        has_partner = (penalties.same_value(batch.y) & others).any(dim=1)
        return targets, others, has_partner & targets.any(dim=1)

    def objective(self, batch: Batch) -> Objective:
        features, logits = self.forward(batch.x)
        features = self.projector(features)
        if self.hparams["is_normalized"] or self.hparams["is_project"]:
            features = F.normalize(features, dim=1)
        temperature, flipped = self.hparams["temperature"], self.hparams["is_flipped"]
        similarity = features @ features.T / temperature * penalties.other_rows(batch)
        numerator, denominator, counted = self.row_sets(batch, penalties.same_value(batch.domains) ^ flipped)
        log_share = penalties.masked_logsumexp(similarity, numerator)
        log_share = log_share - penalties.masked_logsumexp(similarity, denominator)
        penalty = penalties.masked_mean(log_share, counted) * temperature / _BASE_TEMPERATURE
        penalty = -penalty if flipped else penalty
        risk = self.label_loss(logits, batch.y)
        loss = risk + self.hparams["lmbda"] * penalty
        return loss, {"clf_loss": risk, "bn_loss": penalty, "total_loss": loss}


@ALGORITHMS.register
class CondCAD(CAD):
    """Compares a row only with rows of its own class."""

    replayable = True

    def row_sets(self, batch: Batch, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        partners = penalties.same_value(batch.y) & penalties.other_rows(batch)
        return partners & targets, partners, (partners & targets).any(dim=1)
