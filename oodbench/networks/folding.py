"""Folding frozen BatchNorm layers into the convolutions before them.

With fixed statistics the layer is a per-channel scale and shift. Applying those to the kernel
instead of the feature map gives the same function and gradients, and saves a pass over the map in
each direction. Parameters and their names stay as they are.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def fold_frozen_batch_norm(network: nn.Module) -> None:
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return
    try:
        graph = _Tracer().trace(network)
    except (fx.proxy.TraceError, TypeError, RuntimeError):
        return  # Without a graph there is no proof that a convolution feeds only its BatchNorm.
    calls: dict[fx.Node, Any] = {
        node: network.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"
    }
    called = list(calls.values())
    for node, conv in calls.items():
        norm: Any = calls.get(next(iter(node.users))) if len(node.users) == 1 else None
        if type(conv) is nn.Conv2d and _is_plain(norm) and called.count(conv) == called.count(norm) == 1:
            conv.forward = partial(_folded_convolution, conv, norm)  # type: ignore[method-assign]
            norm.forward = partial(_activation_only, norm)


def _is_plain(norm: nn.Module | None) -> bool:
    known = type(norm) is nn.BatchNorm2d or type(norm).__name__ == "BatchNormAct2d"
    return known and isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats


def _folded_convolution(conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
    return conv._conv_forward(x, conv.weight * scale[:, None, None, None], norm.bias + offset * scale)


def _activation_only(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """Timm's BatchNormAct2d holds its dropout and activation as children."""
    for child in norm.children():
        x = child(x)
    return x
