"""Gaussian kernel density estimates of many features at once: linear binning, then an FFT convolution."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

POINTS_PER_BANDWIDTH = 4
_REACH = 4 * POINTS_PER_BANDWIDTH
"""Grid points beyond which a kernel has no mass to speak of."""
_MAX_PLAIN_SPAN = 512
_TRANSPOSED_ROWS = 256


def masses(features: Tensor, groupings: Tensor, n_cells: int, bandwidth: float) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield feature numbers with their [grouping, feature, cell, grid point] probability masses, a chunk at a time.

    `groupings` is [grouping, sample]: ways of putting the samples into cells, with the same sizes.
    Each feature's grid covers its whole support, so heavy tails get more points.
    """
    scale, lowest = POINTS_PER_BANDWIDTH / bandwidth, features.amin(dim=0)
    positions = features.new_empty(features.shape[::-1])
    for start in range(0, len(features), _TRANSPOSED_ROWS):
        rows = slice(start, start + _TRANSPOSED_ROWS)
        positions[:, rows] = (features[rows] - lowest).mul_(scale).T
    spans = positions.amax(dim=1)
    wide = (spans > _MAX_PLAIN_SPAN).nonzero()[:, 0]
    for some in wide.split(256) if len(wide) else ():
        positions[some] = _close_gaps(features[:, some].T.double() * scale).to(positions)
        spans[some] = positions[some].amax(dim=1)
    needed = spans + 2 * _REACH + 2
    quantum = 2 ** (needed.log2().floor() - 1)
    points = ((needed / quantum).ceil() * quantum).long()

    shares = 1 / torch.bincount(groupings[0], minlength=n_cells).clamp_(min=1).to(positions.dtype)
    budget = 2**26 if features.is_cuda else 2**18
    for n_points in points.unique().tolist():
        starts, kernel = groupings * n_points + _REACH, _kernel(n_points, positions)
        chunk = max(1, budget // max(n_cells * n_points, len(features)))
        for which in (points == n_points).nonzero()[:, 0].split(chunk):
            binned = _bin(positions.index_select(0, which), starts, n_cells * n_points)
            binned = binned.unflatten(2, (n_cells, n_points)).mul_(shares[:, None])
            yield which, torch.fft.irfft(torch.fft.rfft(binned).mul_(kernel), n_points)


def _close_gaps(positions: Tensor) -> Tensor:
    """Kernels further apart than their reach do not overlap, so the space between them changes no distance."""
    ordered, order = positions.sort(dim=1)
    gaps = ordered.diff(dim=1, prepend=ordered[:, :1]).clamp_(max=2 * _REACH)
    return torch.empty_like(positions).scatter_(1, order, gaps.cumsum(dim=1))


def _bin(positions: Tensor, starts: Tensor, n_slots: int) -> Tensor:
    """Share each sample between the two grid points around it. `starts` has the first slot of its cell."""
    below, upper_share = positions.long(), positions.frac_()
    lower_share = 1 - upper_share
    binned = positions.new_zeros(len(starts), len(positions), n_slots)
    for own, own_starts in zip(binned, starts, strict=True):
        slots = below + own_starts
        own.scatter_add_(1, slots, lower_share)
        own[:, 1:].scatter_add_(1, slots, upper_share)
    return binned


def _kernel(n_points: int, like: Tensor) -> Tensor:
    """The Gaussian's Fourier transform."""
    # Linear binning has already spread each sample by a variance of 1/6.
    variance = POINTS_PER_BANDWIDTH**2 - 1 / 6
    frequencies = torch.fft.rfftfreq(n_points, device=like.device, dtype=like.dtype)
    # Far below rounding, and subnormal numbers are slow.
    return torch.exp((-2 * math.pi**2 * variance * frequencies.square()).clamp_(min=-30))
