"""Comparing (class, domain) cells: across domains for variation, across classes for informativeness."""

from collections.abc import Callable

import torch
from torch import Tensor

Between = Callable[[Tensor, Tensor], Tensor]

MAX_EXACT_CLASSES = 100
_STANDARD_ERROR = 0.0008
_LEAST_OFFSETS = 12
_OFFSETS_PER_CHECK = 4


class Pairs:
    """Takes masses as [feature, class, domain, grid point]. `filled` is [class, domain].

    With the classes in a circle, each offset pairs every class with one other, and the offsets up to half
    the circle give all pairs. Many classes should come in random order, as only some offsets are taken.
    """

    def __init__(self, filled: Tensor, between: Between) -> None:
        self._between = between
        n_classes, n_domains = filled.shape
        self._domain_pairs = [filled[:, gap:] & filled[:, :-gap] for gap in range(1, n_domains)]
        offsets = torch.arange(1, n_classes // 2 + 1, device=filled.device)[:, None]
        both = filled & filled[(torch.arange(n_classes, device=filled.device) + offsets) % n_classes]
        self._barred = torch.where(both, 0.0, torch.inf)
        # Half way round, each pair comes up twice.
        self._weights = both.any(dim=2) * torch.where(2 * offsets == n_classes, 0.5, 1.0)
        self._counts = self._weights.sum(dim=1)
        self._samples = n_classes > MAX_EXACT_CLASSES

    def variation(self, masses: Tensor) -> Tensor:
        largest = [
            self._between(masses[:, :, gap:], masses[:, :, :-gap]).mul_(both).amax(dim=(1, 2))
            for gap, both in enumerate(self._domain_pairs, start=1)
        ]
        return torch.stack(largest).amax(dim=0)

    def informativeness(self, masses: Tensor) -> Tensor:
        sums = masses.new_zeros(len(self._counts), len(masses))
        for index, (barred, weights) in enumerate(zip(self._barred, self._weights, strict=True)):
            offset = index + 1
            ahead = self._between(masses[:, :-offset], masses[:, offset:])
            around = self._between(masses[:, -offset:], masses[:, :offset])
            nearest = torch.cat([ahead, around], dim=1).add_(barred).amin(dim=2).nan_to_num_(posinf=0)
            sums[index] = nearest.mul_(weights).sum(dim=1)
            checks = self._samples and offset >= _LEAST_OFFSETS and offset % _OFFSETS_PER_CHECK == 0
            if checks and self._is_precise(sums[:offset]):
                return sums.sum(dim=0) / self._counts[:offset].sum()
        return sums.sum(dim=0) / self._counts.sum().clamp(min=1)

    def _is_precise(self, sums: Tensor) -> bool:
        """The standard error of a ratio estimate, from offsets that are drawn without replacement."""
        taken, counts = len(sums), self._counts[: len(sums), None]
        residuals = (sums - counts * sums.sum(dim=0) / counts.sum()) / counts.mean()
        variance = residuals.var(dim=0).amax() / taken * (1 - taken / len(self._counts))
        return bool(variance <= _STANDARD_ERROR**2)
