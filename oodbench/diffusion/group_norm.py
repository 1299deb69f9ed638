"""GroupNorm through per-channel sums.

On channels-last maps torch's own CPU kernel works along one group's few channels at a time, and
its backward pass takes several times as long as this one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


def group_norm(norm: nn.GroupNorm, maps: Tensor) -> Tensor:
    """Statistics are fp32 or better, and the result has the maps' type and layout."""
    return _GroupNorm.apply(maps, norm.weight, norm.bias, norm.num_groups, norm.eps)


class _GroupNorm(torch.autograd.Function):
    """Values of one image and channel have the shape [image, group, channel of the group]."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        precise = maps.to(torch.promote_types(maps.dtype, torch.float32), copy=True)
        mean = _channel_means(precise, groups).mean(dim=2, keepdim=True)
        variance = _channel_means(precise.square_(), groups).mean(dim=2, keepdim=True) - mean.square()
        inverse_std = variance.clamp_(min=0).add_(eps).rsqrt_()
        scale = inverse_std * weight.view(groups, -1)
        ctx.save_for_backward(maps, mean, inverse_std, scale)
        return torch.addcmul(_as_maps(bias.view(groups, -1) - mean * scale, maps), maps, _as_maps(scale, maps))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        maps, mean, inverse_std, scale = ctx.saved_tensors
        groups, pixels = scale.shape[1], maps.shape[2] * maps.shape[3]
        of_bias = _channel_means(slopes, groups)
        of_weight = (_channel_means(slopes * maps, groups) - mean * of_bias) * inverse_std
        # Moving one value also moves its group's variance and mean.
        through_variance = -(of_weight * scale).mean(dim=2, keepdim=True) * inverse_std
        offset = -(of_bias * scale).mean(dim=2, keepdim=True) - mean * through_variance
        of_maps = torch.addcmul(
            *(_as_maps(offset.expand_as(scale), maps), maps), _as_maps(through_variance.expand_as(scale), maps)
        )
        of_maps.addcmul_(slopes, _as_maps(scale, maps))
        return of_maps, of_weight.sum(dim=0).flatten() * pixels, of_bias.sum(dim=0).flatten() * pixels, None, None


def _channel_means(maps: Tensor, groups: int) -> Tensor:
    return maps.mean(dim=(2, 3), dtype=torch.promote_types(maps.dtype, torch.float32)).unflatten(1, (groups, -1))


def _as_maps(values: Tensor, like: Tensor) -> Tensor:
    return values.flatten(1).to(like.dtype)[:, :, None, None]
