"""Parascandolo et al., Learning Explanations That Are Hard to Vary, ICLR 2021."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, uniform


@ALGORITHMS.register
class ANDMask(Algorithm):
    space: ClassVar[Space] = {"tau": Hparam(1.0, uniform(0.5, 1), maximum=1)}
    replayable = True
    acts_on = "logits"

    def mask(self, agreement: torch.Tensor, deviations: Iterable[torch.Tensor]) -> torch.Tensor:
        """Which entries of one parameter may move. `deviations` are computed only if read."""
        return agreement.ge_(self.hparams["tau"])

    def train_step(self, batch: Batch) -> Logs:
        risks, by_domain = [], []
        for x, y in batch.split():
            risks.append(self.risk(x, y))
            by_domain.append(self.gradients(risks[-1]))
        self.apply_gradients([self._masked_mean(gradients) for gradients in zip(*by_domain, strict=True)])
        return {"loss": torch.stack(risks).mean()}

    def _masked_mean(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        total, signs = gradients[0].clone(), gradients[0].sign()
        for gradient in gradients[1:]:
            total += gradient
            signs += gradient.sign()
        mean = total.div_(len(gradients))
        mask = self.mask(signs.abs_().div_(len(gradients)), (gradient - mean for gradient in gradients))
        return mean.mul_(mask).div_(mask.mean() + 1e-10)
