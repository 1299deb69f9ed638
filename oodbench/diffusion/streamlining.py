"""Cheaper forward passes for diffusers' residual, attention and upsampling blocks.

They compute the same functions from the same parameters, so models load and save as before.
Diffusers' own passes leave the channels-last layout, which costs a copy at most layers after that.
These rely on diffusers' internals, so its own passes stay wherever those are not as expected.
`python -m benchmarks.diffusion --streamlining` measures the gain.
"""

import logging
from contextlib import suppress
from functools import cache, partial
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oodbench.diffusion.group_norm import normalised_silu

log = logging.getLogger(__name__)


def streamline(network: nn.Module) -> None:
    """Call it after adding any adapters: a convolution that has one keeps diffusers' pass."""
    if _agrees_with_diffusers():
        _replace_passes(network)


@cache
def _agrees_with_diffusers() -> bool:
    """Whether a tiny network with every kind of block gives the same output either way."""
    try:
        # The caller's random numbers must not depend on whether this process has checked before.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            network = diffusers.UNet2DModel(
                block_out_channels=(4, 8),
                down_block_types=("DownBlock2D",) * 2,
                up_block_types=("UpBlock2D",) * 2,
                layers_per_block=1,
                attention_head_dim=None,
                norm_num_groups=2,
            ).double()
            for parameter in network.parameters():
                parameter.normal_(std=0.5)
            inputs = torch.randn(2, 3, 4, 4, dtype=torch.float64), torch.tensor([3, 700])
            expected = network(*inputs).sample
            _replace_passes(network)
            if torch.allclose(network(*inputs).sample, expected, atol=1e-5):
                return True
            reason = "the outputs differ"
    except Exception as error:
        reason = repr(error)
    log.warning("Using the slower passes of diffusers %s, as oodbench's do not fit: %s", diffusers.__version__, reason)
    return False


def _replace_passes(network: nn.Module) -> None:
    block: Any
    for block in list(network.modules()):
        with suppress(AttributeError):  # A block without the settings that are checked here is not a known one.
            if _is_plain_residual(block):
                block.forward = partial(_residual, block)
            elif _is_plain_upsampler(block):
                block.forward = partial(_upsampled, block)
            elif _is_plain_attention(block):
                block.forward = partial(_attended, block)
            elif type(getattr(block, "conv_norm_out", None)) is nn.GroupNorm and type(block.conv_act) is nn.SiLU:
                block.conv_norm_out.forward = partial(normalised_silu, block.conv_norm_out)
                block.conv_act = nn.Identity()


def _is_diffusers(block: nn.Module, class_name: str) -> bool:
    """By name, because these classes are not public and may move."""
    return type(block).__name__ == class_name and type(block).__module__.startswith("diffusers.")


def _is_plain_residual(block: Any) -> bool:
    if not _is_diffusers(block, "ResnetBlock2D") or block.up or block.down or block.skip_time_act:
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
        _is_diffusers(block, "Upsample2D")
        and block.interpolate
        and block.norm is None
        and type(conv) is nn.Conv2d
        and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
    )


def _is_plain_attention(block: Any) -> bool:
    """The one-headed attention over a map's pixels of Ho et al.'s network and of autoencoders."""
    return (
        _is_diffusers(block, "Attention")
        and type(block.group_norm) is nn.GroupNorm
        and (block.heads, block.residual_connection, block.rescale_output_factor) == (1, True, 1)
        and not (block.is_cross_attention or block.added_kv_proj_dim or block.spatial_norm or block.norm_q)
    )


def _attended(block: Any, x: Tensor, *more: Any, **named: Any) -> Tensor:
    if more or named.keys() - {"temb"}:  # Only a spatial norm reads the time's embedding.
        return type(block).forward(block, x, *more, **named)
    rows = block.group_norm(x).flatten(2).mT.contiguous()
    query, key, value = (project(rows) for project in (block.to_q, block.to_k, block.to_v))
    if x.is_cuda:
        mixed = F.scaled_dot_product_attention(query[:, None], key[:, None], value[:, None])[:, 0]
    else:  # A CPU's fused kernel is slow for one wide head.
        mixed = (query * block.scale @ key.mT).softmax(dim=2) @ value
    return x + block.to_out[1](block.to_out[0](mixed)).mT.unflatten(2, x.shape[2:])


def _residual(block: Any, x: Tensor, temb: Tensor | None = None, *more: Any, **named: Any) -> Tensor:
    """On a GPU each bias is a pass over the maps, so they are added where another term is anyway."""
    if more or named:
        return type(block).forward(block, x, temb, *more, **named)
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


def _upsampled(block: Any, x: Tensor, output_size: Any = None, *more: Any, **named: Any) -> Tensor:
    """Doubling the pixels and a 3 x 3 convolution are one transposed 4 x 4 convolution, with 4/9 of the products."""
    if output_size is not None or more or named:
        return type(block).forward(block, x, output_size, *more, **named)
    kernel = block.conv.weight.flip(2, 3).transpose(0, 1)
    kernel = F.pad(kernel, (0, 1)) + F.pad(kernel, (1, 0))
    kernel = F.pad(kernel, (0, 0, 0, 1)) + F.pad(kernel, (0, 0, 1, 0))
    return F.conv_transpose2d(x, kernel.contiguous(memory_format=torch.channels_last), block.conv.bias, 2, 1)
