"""Distances between all pairs of densities: [..., k, grid point] masses to [..., k, k]."""

from collections.abc import Callable

import torch
from torch import Tensor

KL_FLOOR = 1e-6
"""The least mass at a grid point. Without one, densities that do not overlap are infinitely far apart."""


def total_variation(masses: Tensor, _spacing: float) -> Tensor:
    return (torch.cdist(masses, masses, p=1) / 2).clamp_(max=1)


def l2(masses: Tensor, spacing: float) -> Tensor:
    return torch.cdist(masses, masses, compute_mode="donot_use_mm_for_euclid_dist") / spacing**0.5


def symmetric_kl(masses: Tensor, _spacing: float) -> Tensor:
    """The mean of the two directions' divergences."""
    floored = masses.clamp(min=KL_FLOOR).double()
    cross = floored @ floored.log().mT
    one_way = cross.diagonal(dim1=-2, dim2=-1)[..., None] - cross
    return ((one_way + one_way.mT) / 2).clamp_(min=0).to(masses.dtype)


DISTANCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "total_variation": total_variation,
    "symmetric_kl": symmetric_kl,
    "l2": l2,
}
