"""Gaussian kernel density estimates of many features at once: linear binning, then an FFT convolution."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

POINTS_PER_BANDWIDTH = 4
_REACH = 4 * POINTS_PER_BANDWIDTH
"""Grid points beyond which a kernel has no mass to speak of."""
_MAX_PLAIN_SPAN = 512


def masses(
    features: Tensor, cells: Tensor, n_cells: int, bandwidth: float, floats_per_feature: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield feature numbers with their [feature, cell, grid point] probability masses, a chunk at a time.

    Each feature's grid covers its whole support, so heavy tails get more points. The caller states
    the floats that it will need for each feature, and the chunks leave room for them.
    """
    positions = (features - features.amin(dim=0)).T.contiguous().mul_(POINTS_PER_BANDWIDTH / bandwidth)
    wide = (positions.amax(dim=1) > _MAX_PLAIN_SPAN).nonzero()[:, 0]
    for some in wide.split(256) if len(wide) else ():
        positions[some] = _close_gaps(features[:, some].T.double() * (POINTS_PER_BANDWIDTH / bandwidth)).to(positions)
    needed = positions.amax(dim=1) + 2 * _REACH + 2
    quantum = 2 ** (needed.log2().floor() - 1)
    points = ((needed / quantum).ceil() * quantum).long()

    shares = 1 / torch.bincount(cells, minlength=n_cells)[cells].to(positions.dtype)
    budget = 2**27 if features.is_cuda else 2**19
    for n_points in points.unique().tolist():
        chunk = max(1, budget // max(n_cells * n_points, len(cells), floats_per_feature))
        for which in (points == n_points).nonzero()[:, 0].split(chunk):
            yield which, _smooth(_bin(positions[which] + _REACH, cells, shares, n_cells, n_points))


def _close_gaps(positions: Tensor) -> Tensor:
    """Kernels further apart than their reach do not overlap, so the space between them changes no distance."""
    ordered, order = positions.sort(dim=1)
    gaps = ordered.diff(dim=1, prepend=ordered[:, :1]).clamp_(max=2 * _REACH)
    return torch.empty_like(positions).scatter_(1, order, gaps.cumsum(dim=1))


def _bin(positions: Tensor, cells: Tensor, shares: Tensor, n_cells: int, n_points: int) -> Tensor:
    below = positions.floor()
    upper_share = (positions - below).mul_(shares)
    slots = below.long().add_(cells * n_points)
    binned = positions.new_zeros(len(positions), n_cells * n_points)
    binned.scatter_add_(1, slots, shares - upper_share)
    binned[:, 1:].scatter_add_(1, slots, upper_share)
    return binned.view(-1, n_cells, n_points)


def _smooth(binned: Tensor) -> Tensor:
    n_points = binned.shape[2]
    # Linear binning has already spread each sample by a variance of 1/6.
    variance = POINTS_PER_BANDWIDTH**2 - 1 / 6
    frequencies = torch.fft.rfftfreq(n_points, device=binned.device, dtype=binned.dtype)
    kernel = torch.exp(-2 * math.pi**2 * variance * frequencies.square())
    return torch.fft.irfft(torch.fft.rfft(binned).mul_(kernel), n_points)
