"""Definitions 3.1 and 3.2 of the paper, for every feature."""

from typing import NamedTuple

import torch
from torch import Tensor

from oodbench.core.errors import UserError, unknown
from oodbench.variation import density
from oodbench.variation.distances import DISTANCES


class Undefined(UserError, ValueError):
    """The samples allow no comparison between domains."""


class Measures(NamedTuple):
    variation: Tensor
    informativeness: Tensor
    bandwidth: float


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
    n_classes, n_domains = cells.filled.shape
    domain_pairs = _pairs(cells.filled)
    if not domain_pairs.any():
        raise Undefined("variation is undefined: no class has two samples in each of two domains")
    class_pairs = _pairs(cells.filled.T)
    comparable = class_pairs.any(dim=0)
    bandwidth = bandwidth or _bandwidth(cells)

    between = DISTANCES[distance]
    spacing = bandwidth / density.POINTS_PER_BANDWIDTH
    variation, informativeness = cells.features.new_zeros(2, features.shape[1])
    chunks = density.masses(cells.features, cells.numbers, cells.filled.numel(), bandwidth, class_pairs.numel())
    for which, masses in chunks:
        masses = masses.unflatten(1, (n_classes, n_domains))
        variation[which] = (between(masses, spacing) * domain_pairs).amax(dim=(1, 2, 3))
        apart = between(masses.transpose(1, 2), spacing).masked_fill_(~class_pairs, torch.inf).amin(dim=1)
        informativeness[which] = apart.masked_fill_(~comparable, 0).sum(dim=(1, 2)) / comparable.sum().clamp(min=1)
    return Measures(variation, informativeness, bandwidth)


def _cells(features: Tensor, labels: Tensor, domains: Tensor) -> _Cells:
    if features.ndim != 2 or labels.shape != features.shape[:1] or domains.shape != labels.shape:
        raise ValueError("features, labels and domains should have the shapes [n, d], [n] and [n]")
    features = features.detach()
    if features.dtype == torch.float64:
        features = features - features.median(dim=0).values  # So that an offset costs no precision below.
    features = features.float()
    if not (features * 0).sum().isfinite():
        raise ValueError("the features hold NaN or infinite values")
    classes, class_index = labels.to(features.device).unique(return_inverse=True)
    names, domain_index = domains.to(features.device).unique(return_inverse=True)
    index = class_index * len(names) + domain_index
    filled = torch.bincount(index, minlength=len(classes) * len(names)) >= 2
    kept = filled[index]
    return _Cells(features if kept.all() else features[kept], index[kept], filled.view(len(classes), len(names)))


def _pairs(filled: Tensor) -> Tensor:
    """[a, b] to [a, b, b]: which pairs of different cells in a row are both filled."""
    different = ~torch.eye(filled.shape[1], dtype=torch.bool, device=filled.device)
    return filled[:, :, None] & filled[:, None] & different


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
