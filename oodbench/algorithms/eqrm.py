"""Eastwood et al., Probable Domain Generalization via Quantile Risk Minimization, NeurIPS 2022."""

from statistics import NormalDist
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import F, torch
from oodbench.hparams import Hparam, Space, log10_uniform, uniform

_HALVINGS = 52


@ALGORITHMS.register
class EQRM(Algorithm):
    space: ClassVar[Space] = {
        "eqrm_quantile": Hparam(0.75, uniform(0.5, 0.99), minimum=1e-6, maximum=1 - 1e-6),
        "eqrm_burnin_iters": Hparam(2500, log10_uniform(2.5, 3.5)),
        "eqrm_lr": Hparam(1e-6, log10_uniform(-7, -5)),
    }
    min_domains = 2
    replayable = True
    acts_on = "logits"

    def objective(self, batch: Batch) -> Objective:
        risks = self.domain_risks(batch, self.forward(batch.x)[1])
        burnt_in = self.annealed(self.hparams["eqrm_burnin_iters"], 0, 1, new_lr=self.hparams["eqrm_lr"])
        loss = smoothed_quantile(risks, self.hparams["eqrm_quantile"]) if burnt_in else risks.mean()
        return loss, {"loss": loss}


def smoothed_quantile(risks: torch.Tensor, level: float) -> torch.Tensor:
    """The quantile of a Gaussian kernel estimate, with its implicit gradient."""
    bandwidth = 1.06 * risks.var().clamp(min=1e-20).sqrt() * len(risks) ** -0.2
    with torch.no_grad():
        wide = risks.dtype if risks.is_mps else torch.float64  # Apple's GPUs have no float64.
        centres = (risks - risks.min()).to(wide) / bandwidth
        low, width = centres.new_full((), NormalDist().inv_cdf(level)), centres.max()
        for _ in range(_HALVINGS):
            width = width / 2
            low = low + width * (torch.special.ndtr(low + width - centres).mean() < level)
        offsets = (low - centres).to(risks.dtype)
    return F.softmax(-offsets.square() / 2, dim=0) @ (risks + bandwidth * offsets)
