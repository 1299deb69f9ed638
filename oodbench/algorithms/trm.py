"""Xu and Jaakkola, Learning Representations that Support Robust Transfer of Predictors, 2021."""

from typing import ClassVar

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.algorithms.compatibility import HARD_LABELS
from oodbench.core.deferred import F, torch
from oodbench.hparams import Hparam, Space, log10_uniform

_HEAD_STEPS = 30
_HEAD_LR = 0.1
_SERIES_TERMS = 10
_SERIES_LIMIT = 10


@ALGORITHMS.register
class TRM(Algorithm):
    """Fits a linear head to each domain, and penalises its risk on the others."""

    space: ClassVar[Space] = {
        "cos_lambda": Hparam(1e-4, log10_uniform(-5, 0)),
        "iters": Hparam(200, log10_uniform(0, 4)),
        "groupdro_eta": Hparam(1e-2, log10_uniform(-3, -1)),
    }
    min_domains = 2
    linear_head_only = True
    replayable = True
    _DELAYS = ("iters",)
    acts_on = "features"
    refuses: ClassVar[dict[str, str]] = {
        **HARD_LABELS,
        "domains_per_step": "it weighs every pair of domains at every step",
    }

    def build(self) -> None:
        n, bound = self.task.n_domains, self.n_features**-0.5
        # The last column of a head is its bias.
        self.heads = torch.empty(n, self.task.n_classes, self.n_features + 1).uniform_(-bound, bound)
        self.alpha = 1 - torch.eye(n)

    def phase(self) -> bool:
        """Whether the penalty has begun."""
        return self.step >= self.hparams["iters"]

    def objective(self, batch: Batch) -> Objective:
        features, logits = self.forward(batch.x)
        risk = F.cross_entropy(logits, batch.y)
        penalty = self.transfer_risk(batch, features) if self.phase() else risk.new_zeros(())
        return risk + penalty, {"nll": risk, "trm_loss": penalty}

    def transfer_risk(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        rows = F.pad(features, (0, 1), value=1)
        inputs, labels = batch.by_domain(rows), batch.by_domain(batch.y)
        with torch.no_grad():
            if self.hparams["class_balanced"]:
                self.heads[:, :, :-1] = self.classifier.get_parameter("weight")
            for _ in range(_HEAD_STEPS):
                self.heads -= _HEAD_LR * _own_gradients(self.heads, inputs, labels)

        heads = self.heads.clone().requires_grad_()
        alpha = self.alpha / self.alpha.sum(dim=1, keepdim=True)
        weighted = alpha * torch.stack([batch.risks(rows @ head.T) for head in heads])
        self.alpha = alpha * (self.hparams["groupdro_eta"] * weighted.detach()).exp()
        # A head is optimal for its domain, so it moves with the features: the implicit gradient.
        (slopes,) = torch.autograd.grad(weighted.sum(), heads, retain_graph=True)
        direction = _inverse_hessian_product(slopes[..., :-1], self.heads, inputs.detach())
        implicit = (direction * _own_gradients(self.heads, inputs, labels)[..., :-1]).sum()
        return (weighted.sum() - self.hparams["cos_lambda"] * implicit) / batch.n_domains


def _own_gradients(heads: torch.Tensor, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return penalties.logit_gradients(inputs @ heads.mT, labels).mT @ inputs / inputs.shape[1]


def _inverse_hessian_product(vectors: torch.Tensor, heads: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """A Neumann series for each head's weights, cut off once it grows past a limit."""
    probabilities, features = (inputs @ heads.mT).softmax(dim=2), inputs[..., :-1]
    term = total = vectors
    for _ in range(_SERIES_TERMS):
        change = probabilities * (features @ term.mT)
        change = change - probabilities * change.sum(dim=2, keepdim=True)
        term = term - change.mT @ features / features.shape[1]
        total = total + term
        term = term * (total.abs().amax(dim=(1, 2), keepdim=True) <= _SERIES_LIMIT)
    return total
