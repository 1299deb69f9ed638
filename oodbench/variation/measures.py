"""Definitions 3.1 and 3.2 of the paper, for every feature."""

from typing import NamedTuple

import torch
from torch import Tensor

from oodbench.core.errors import UserError, unknown
from oodbench.variation import density
from oodbench.variation.distances import DISTANCES
from oodbench.variation.pairs import Pairs

_LEAST_HEADROOM = 0.01


class Undefined(UserError, ValueError):
    """The samples allow no comparison between domains."""


class Measures(NamedTuple):
    variation: Tensor
    informativeness: Tensor
    bandwidth: float
    corrected: Tensor
    """Variation beyond what chance gives cells of these sizes. It scatters around 0 where domains are alike."""

    def stacked(self) -> Tensor:
        """The [3, feature] rows that a run stores."""
        return torch.stack([self.variation, self.informativeness, self.corrected]).cpu()


class _Cells(NamedTuple):
    """The samples whose (class, domain) cell holds two or more."""

    features: Tensor
    numbers: Tensor
    filled: Tensor
    """[class, domain]"""


def measure(
    features: Tensor, labels: Tensor, domains: Tensor, bandwidth: float | None = None, distance: str = "total_variation"
) -> Measures:
    """Each feature's variation and informativeness, computed on the device that holds the features.

    Takes [n, d] features with [n] labels and domains. A (class, domain) cell with under two
    samples is left out of the pairs.
    """
    if distance not in DISTANCES:
        raise unknown("distance", distance, DISTANCES)
    if bandwidth is not None and not 0 < bandwidth < float("inf"):
        raise ValueError(f"the bandwidth should be positive, not {bandwidth}")
    cells = _cells(features, labels, domains)
    if not (cells.filled.sum(dim=1) >= 2).any():
        raise Undefined("variation is undefined: no class has two samples in each of two domains")
    bandwidth = bandwidth or _bandwidth(cells)

    spacing = bandwidth / density.POINTS_PER_BANDWIDTH
    pairs = Pairs(cells.filled, lambda first, second: DISTANCES[distance](first, second, spacing))
    variation, by_chance, informativeness = cells.features.new_zeros(3, features.shape[1])
    groupings = torch.stack([cells.numbers, _with_shuffled_domains(cells)])
    for which, masses in density.masses(cells.features, groupings, cells.filled.numel(), bandwidth):
        real, shuffled = masses.unflatten(2, cells.filled.shape)
        variation[which], by_chance[which] = pairs.variation(real), pairs.variation(shuffled)
        informativeness[which] = pairs.informativeness(real)
    corrected = variation - by_chance
    if distance == "total_variation":
        # As a share of the way to 1. Where domains are alike the two can be swapped, so the mean stays 0.
        corrected /= (1 - torch.minimum(variation, by_chance)).clamp_(min=_LEAST_HEADROOM)
    return Measures(variation, informativeness, bandwidth, corrected)


def _with_shuffled_domains(cells: _Cells) -> Tensor:
    """The samples' cells, dealt again within each class. Models that share samples share the deal, and its luck."""
    classes = cells.numbers // cells.filled.shape[1]
    order = _permutation(len(classes), classes.device)
    shuffled = torch.empty_like(classes)
    shuffled[order[classes[order].argsort(stable=True)]] = cells.numbers.sort().values
    return shuffled


def _permutation(size: int, device: torch.device) -> Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(0)).to(device)


def _cells(features: Tensor, labels: Tensor, domains: Tensor) -> _Cells:
    if features.ndim != 2 or labels.shape != features.shape[:1] or domains.shape != labels.shape:
        raise ValueError("features, labels and domains should have the shapes [n, d], [n] and [n]")
    # Apple's GPUs have no float64, which heavy tails need.
    features = features.detach().cpu() if features.is_mps else features.detach()
    if features.dtype == torch.float64:
        features = features - features.median(dim=0).values  # So that an offset costs no precision below.
    features = features.float()
    if features.numel() and not torch.stack(features.aminmax()).isfinite().all():
        raise ValueError("the features hold NaN or infinite values")
    classes, class_index = labels.to(features.device).unique(return_inverse=True)
    names, domain_index = domains.to(features.device).unique(return_inverse=True)
    index = _permutation(len(classes), features.device)[class_index] * len(names) + domain_index
    filled = torch.bincount(index, minlength=len(classes) * len(names)) >= 2
    kept = filled[index]
    return _Cells(features if kept.all() else features[kept], index[kept], filled.view(len(classes), len(names)))


def _bandwidth(cells: _Cells) -> float:
    """1.06 · n^(-1/5) · s, for the mean cell size n and the mean within-cell standard deviation s."""
    sizes = torch.bincount(cells.numbers, minlength=cells.filled.numel())
    empty = cells.features.new_zeros(len(sizes), cells.features.shape[1])
    means = empty.index_add(0, cells.numbers, cells.features) / sizes[:, None]
    squares = empty.index_add(0, cells.numbers, means[cells.numbers].sub_(cells.features).square_())
    spread = (squares / (sizes[:, None] - 1))[sizes > 0].sqrt().mean().item()
    if spread == 0:  # Point masses, which any narrow kernel tells apart.
        return 1e-6 * (cells.features.abs().amax().item() or 1)
    return float(1.06 * sizes[sizes > 0].float().mean().item() ** -0.2 * spread)
