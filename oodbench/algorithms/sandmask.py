"""Shahtalebi et al., SAND-mask: An Enhanced Gradient Masking Strategy, 2021."""

from collections.abc import Iterable
from typing import ClassVar

from oodbench.algorithms.andmask import ANDMask
from oodbench.algorithms.base import ALGORITHMS
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparam, Hparams, Space, log10_uniform, uniform


@ALGORITHMS.register
class SANDMask(ANDMask):
    space: ClassVar[Space] = {"tau": Hparam(0.5, uniform(0, 1), maximum=1), "k": Hparam(10.0, log10_uniform(-3, 5))}
    min_domains = 2
    replayable = True

    @classmethod
    def check(cls, hparams: Hparams, n_domains: int) -> None:
        super().check(hparams, n_domains)
        if hparams["tau"] == 1:
            raise UserError("SANDMask with tau = 1 masks every gradient and never trains")

    def mask(self, agreement: torch.Tensor, deviations: Iterable[torch.Tensor]) -> torch.Tensor:
        squares, count = torch.zeros_like(agreement), 0
        for deviation in deviations:
            squares.addcmul_(deviation, deviation)
            count += 1
        variance = squares.div_(count - 1).clamp_(min=1e-30)
        return agreement.sub_(self.hparams["tau"]).mul_(self.hparams["k"]).div_(variance).tanh_().relu_()
