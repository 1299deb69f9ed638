"""Distances between densities: two [..., grid point] arrays of masses to [...]."""

from collections.abc import Callable

import torch
from torch import Tensor

KL_FLOOR = 1e-6
"""The least mass at a grid point. Without one, densities that do not overlap are infinitely far apart."""


def total_variation(first: Tensor, second: Tensor, _spacing: float) -> Tensor:
    return (first - second).abs_().sum(dim=-1).mul_(0.5).clamp_(max=1)


def l2(first: Tensor, second: Tensor, spacing: float) -> Tensor:
    return torch.linalg.vector_norm(first - second, dim=-1) / spacing**0.5


def symmetric_kl(first: Tensor, second: Tensor, _spacing: float) -> Tensor:
    """The mean of the two directions' divergences."""
    first, second = first.clamp(min=KL_FLOOR), second.clamp(min=KL_FLOOR)
    return (first / second).log_().mul_(first - second).sum(dim=-1) / 2


DISTANCES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "total_variation": total_variation,
    "symmetric_kl": symmetric_kl,
    "l2": l2,
}
