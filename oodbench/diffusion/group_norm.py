"""A per-channel shift, GroupNorm and SiLU as one operation on channels-last maps.

Torch's own GroupNorm converts such maps on a GPU. On a CPU it works along one group's few channels
at a time, and its backward pass takes several times as long as this one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def normalised_silu(norm: nn.GroupNorm, maps: Tensor, shift: Tensor | None = None) -> Tensor:
    """`silu(norm(maps + shift))`, for a shift by [image, channel]. Statistics are fp32 or better."""
    grouped = (norm.num_groups, -1)
    rows = maps.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, grouped)
    shift = rows.new_zeros(()) if shift is None else shift[:, None].unflatten(2, grouped)
    result = _NormalisedSilu.apply(rows, shift, norm.weight.view(grouped), norm.bias.view(grouped), norm.eps)
    return result.flatten(2).unflatten(1, maps.shape[2:]).permute(0, 3, 1, 2)


class _NormalisedSilu(torch.autograd.Function):
    """The dimensions are image, pixel, group, and channel of the group."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        result, *saved = _forward(rows, shift, weight, bias, eps)
        ctx.save_for_backward(rows, *saved)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        of_rows, of_shift, of_weight, of_bias = _backward(slopes, *ctx.saved_tensors)
        return of_rows, of_shift if ctx.needs_input_grad[1] else None, of_weight, of_bias, None


def _forward(rows: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The shift moves only the statistics and the offset, so it costs no pass over the maps."""
    means = _over_pixels(rows)
    shifted = means + shift
    apart = shifted - _over_group(shifted)
    variance = _over_group((_mean_squares(rows) - means.square()).clamp(min=0) + apart.square())
    inverse_std = (variance + eps).rsqrt()
    centre, scale = means - apart, inverse_std * weight
    offset = bias - centre * scale
    return F.silu(_affine(rows, scale, offset), inplace=True), apart, centre, inverse_std, scale, offset


def _backward(
    slopes: Tensor, rows: Tensor, apart: Tensor, centre: Tensor, inverse_std: Tensor, scale: Tensor, offset: Tensor
) -> tuple[Tensor, ...]:
    slopes = torch.ops.aten.silu_backward(slopes, _affine(rows, scale, offset))
    of_bias = _over_pixels(slopes)
    of_weight = (_over_pixels(slopes * rows) - centre * of_bias) * inverse_std
    # Moving one value also moves its group's mean and variance.
    through_mean, through_variance = -_over_group(of_bias * scale), -_over_group(of_weight * scale) * inverse_std
    of_rows = _affine(rows, through_variance.expand_as(scale), through_mean - centre * through_variance)
    of_shift = of_bias * scale + through_mean + apart * through_variance
    pixels = rows.shape[1]
    of_rows = of_rows.addcmul_(slopes, scale.to(rows.dtype))
    return of_rows, of_shift * pixels, of_weight.sum(dim=(0, 1)) * pixels, of_bias.sum(dim=(0, 1)) * pixels


def _affine(rows: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(offset.to(rows.dtype), rows, scale.to(rows.dtype).contiguous())


def _precise(rows: Tensor) -> torch.dtype:
    return torch.promote_types(rows.dtype, torch.float32)


def _over_pixels(rows: Tensor) -> Tensor:
    return rows.mean(dim=1, keepdim=True, dtype=_precise(rows))


def _over_group(values: Tensor) -> Tensor:
    return values.mean(dim=3, keepdim=True)


def _mean_squares(rows: Tensor) -> Tensor:
    if rows.is_cuda:  # One pass there, but not vectorised on a CPU.
        return torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=_precise(rows)).square() / rows.shape[1]
    return _over_pixels(rows.to(_precise(rows), copy=True).square_())
