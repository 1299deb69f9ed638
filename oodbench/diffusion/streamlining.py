"""Cheaper forward passes for diffusers' residual, attention and upsampling blocks.

They compute the same functions from the same parameters, so models load and save as before.
Diffusers' own passes leave the channels-last layout, which costs a copy at most layers after that.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from oodbench.diffusion.group_norm import normalised_silu


def streamline(network: nn.Module) -> None:
    """Call it after adding any adapters: a convolution that has one keeps diffusers' pass."""
    block: Any
    for block in list(network.modules()):
        if _is_plain_residual(block):
            block.forward = partial(_residual, block)
        elif _is_plain_upsampler(block):
            block.forward = partial(_upsampled, block)
        elif _is_plain_attention(block):
            block.forward = partial(_attended, block)
        elif type(getattr(block, "conv_norm_out", None)) is nn.GroupNorm and type(block.conv_act) is nn.SiLU:
            block.conv_norm_out.forward = partial(normalised_silu, block.conv_norm_out)
            block.conv_act = nn.Identity()


def _is_plain_residual(block: Any) -> bool:
    if type(block) is not ResnetBlock2D or block.up or block.down or block.skip_time_act:
        return False
    convolutions = filter(None, [block.conv1, block.conv2, block.conv_shortcut])
    return (
        (block.time_embedding_norm, block.output_scale_factor) == ("default", 1)
        and type(block.nonlinearity) is nn.SiLU
        and all(type(conv) is nn.Conv2d and conv.bias is not None for conv in convolutions)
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


def _is_plain_attention(block: Any) -> bool:
    """The one-headed attention over a map's pixels of Ho et al.'s network and of autoencoders."""
    return (
        type(block) is Attention
        and type(block.group_norm) is nn.GroupNorm
        and (block.heads, block.residual_connection, block.rescale_output_factor) == (1, True, 1)
        and not (block.is_cross_attention or block.added_kv_proj_dim or block.spatial_norm or block.norm_q)
    )


def _attended(block: Any, x: Tensor, **_unused: Any) -> Tensor:
    rows = block.group_norm(x).flatten(2).mT.contiguous()
    query, key, value = (project(rows) for project in (block.to_q, block.to_k, block.to_v))
    if x.is_cuda:
        mixed = F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
    else:  # A CPU's fused kernel is slow for one wide head.
        mixed = (query * block.scale @ key.mT).softmax(dim=2) @ value
    return x + block.to_out[1](block.to_out[0](mixed)).mT.unflatten(2, x.shape[2:])


def _residual(block: Any, x: Tensor, temb: Tensor | None = None) -> Tensor:
    """On a GPU each bias is a pass over the maps, so they are added where another term is anyway."""
    hidden = _unbiased(block.conv1, normalised_silu(block.norm1, x))
    shift = block.conv1.bias[None]
    if block.time_emb_proj is not None and temb is not None:
        shift = shift + block.time_emb_proj(F.silu(temb))
    hidden, bias = block.dropout(normalised_silu(block.norm2, hidden, shift)), block.conv2.bias
    if block.conv_shortcut is not None:
        x, bias = _unbiased(block.conv_shortcut, x), bias + block.conv_shortcut.bias
    return block.conv2._conv_forward(hidden, block.conv2.weight, bias).add_(x)


def _unbiased(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return conv._conv_forward(x, conv.weight, None)


def _upsampled(block: Any, x: Tensor, output_size: Any = None) -> Tensor:
    """Doubling the pixels and a 3 x 3 convolution are one transposed 4 x 4 convolution, with 4/9 of the products."""
    if output_size is not None:
        return Upsample2D.forward(block, x, output_size)
    kernel = block.conv.weight.flip(2, 3).transpose(0, 1)
    kernel = F.pad(kernel, (0, 1)) + F.pad(kernel, (1, 0))
    kernel = F.pad(kernel, (0, 0, 0, 1)) + F.pad(kernel, (0, 0, 1, 0))
    return F.conv_transpose2d(x, kernel.contiguous(memory_format=torch.channels_last), block.conv.bias, 2, 1)
