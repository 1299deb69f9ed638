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
    maps = maps.permute(0, 2, 3, 1).unflatten(3, grouped)
    shift = maps.new_zeros(()) if shift is None else shift[:, None, None].unflatten(3, grouped)
    result = _NormalisedSilu.apply(maps, shift, norm.weight.view(grouped), norm.bias.view(grouped), norm.eps)
    return result.flatten(3).permute(0, 3, 1, 2)


class _NormalisedSilu(torch.autograd.Function):
    """The dimensions are image, row, column, group, and channel of the group."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        result, *saved = _forward(maps, shift, weight, bias, eps)
        ctx.save_for_backward(maps, *saved)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        of_maps, of_shift, of_weight, of_bias = _backward(slopes, *ctx.saved_tensors)
        return of_maps, of_shift if ctx.needs_input_grad[1] else None, of_weight, of_bias, None


def _forward(maps: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The shift moves only the statistics and the offset, so it costs no pass over the maps."""
    means = _over_pixels(maps)
    shifted = means + shift
    apart = shifted - _over_group(shifted)
    variance = _over_group(_variances(maps, means) + apart.square())
    inverse_std = (variance + eps).rsqrt()
    centre, scale = means - apart, inverse_std * weight
    offset = bias - centre * scale
    return F.silu(_affine(maps, scale, offset), inplace=True), apart, centre, inverse_std, scale, offset


def _backward(
    slopes: Tensor, maps: Tensor, apart: Tensor, centre: Tensor, inverse_std: Tensor, scale: Tensor, offset: Tensor
) -> tuple[Tensor, ...]:
    slopes = torch.ops.aten.silu_backward(slopes, _affine(maps, scale, offset))
    of_bias = _over_pixels(slopes)
    of_weight = (_over_pixels(slopes * maps) - centre * of_bias) * inverse_std
    # Moving one value also moves its group's mean and variance.
    through_mean, through_variance = -_over_group(of_bias * scale), -_over_group(of_weight * scale) * inverse_std
    of_maps = _affine(maps, through_variance.expand_as(scale), through_mean - centre * through_variance)
    of_shift = of_bias * scale + through_mean + apart * through_variance
    pixels = maps.shape[1] * maps.shape[2]
    of_maps = of_maps.addcmul_(slopes, scale.to(maps.dtype))
    return of_maps, of_shift * pixels, of_weight.sum(dim=(0, 1, 2)) * pixels, of_bias.sum(dim=(0, 1, 2)) * pixels


def _affine(maps: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return torch.addcmul(offset.to(maps.dtype), maps, scale.to(maps.dtype).contiguous())


def _over_pixels(maps: Tensor) -> Tensor:
    precise = torch.promote_types(maps.dtype, torch.float32)
    # A CPU would first convert the whole maps. It adds in fp32 anyway, and rounds only each column's sum.
    summed = maps if maps.is_cuda else maps.sum(dim=1, keepdim=True)
    return summed.sum(dim=(1, 2), keepdim=True, dtype=precise) / (maps.shape[1] * maps.shape[2])


def _over_group(values: Tensor) -> Tensor:
    return values.mean(dim=4, keepdim=True)


def _variances(maps: Tensor, means: Tensor) -> Tensor:
    if maps.is_cuda:  # One pass there, but not vectorised on a CPU.
        norms = torch.linalg.vector_norm(maps, dim=(1, 2), keepdim=True, dtype=means.dtype)
        return (norms.square() / (maps.shape[1] * maps.shape[2]) - means.square()).clamp(min=0)
    return _over_pixels((maps - means.to(maps.dtype)).square_())
