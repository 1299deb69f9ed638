"""Cheaper forward passes for diffusers' residual and upsampling blocks.

They compute the same functions from the same parameters, so models load and save as before.
Diffusers' own passes leave the channels-last layout, which costs a copy at most layers after that.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from oodbench.diffusion.group_norm import group_norm


def streamline(network: nn.Module) -> None:
    for block in network.modules():
        if _is_plain_residual(block):
            block.forward = partial(_residual, block)
        elif _is_plain_upsampler(block):
            block.forward = partial(_upsampled, block)


def _is_plain_residual(block: Any) -> bool:
    return (
        type(block) is ResnetBlock2D
        and not (block.up or block.down or block.skip_time_act)
        and (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and type(block.nonlinearity) is nn.SiLU
    )


def _is_plain_upsampler(block: Any) -> bool:
    conv = getattr(block, "conv", None)
    return (
        type(block) is Upsample2D
        and block.interpolate
        and block.norm is None
        and type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
    )


def _residual(block: Any, x: Tensor, temb: Tensor | None = None) -> Tensor:
    hidden = block.conv1(_activated(block.norm1, x))
    if block.time_emb_proj is not None:
        hidden += block.time_emb_proj(F.silu(temb))[:, :, None, None]
    hidden = block.conv2(block.dropout(_activated(block.norm2, hidden)))
    return hidden.add_(x if block.conv_shortcut is None else block.conv_shortcut(x))


def _activated(norm: nn.GroupNorm, x: Tensor) -> Tensor:
    return F.silu(group_norm(norm, x))


def _upsampled(block: Any, x: Tensor, output_size: Any = None) -> Tensor:
    """Doubling the pixels and a 3 x 3 convolution are one transposed 4 x 4 convolution, with 4/9 of the products."""
    if output_size is not None or type(block.conv) is not nn.Conv2d:
        return Upsample2D.forward(block, x, output_size)
    kernel = block.conv.weight.flip(2, 3).transpose(0, 1)
    kernel = F.pad(kernel, (0, 1)) + F.pad(kernel, (1, 0))
    kernel = F.pad(kernel, (0, 0, 0, 1)) + F.pad(kernel, (0, 0, 1, 0))
    return F.conv_transpose2d(x, kernel.contiguous(memory_format=torch.channels_last), block.conv.bias, 2, 1)
