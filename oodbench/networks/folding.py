"""Folding frozen BatchNorm layers into the convolutions before them.

With fixed statistics the layer is a per-channel scale and shift. Applying those to the kernel
instead of the feature map gives the same function and gradients, and saves a pass over the map in
each direction. Parameters and their names stay as they are. A pair computes as it did before
whenever its BatchNorm uses the batch's statistics, or either layer has been replaced or wrapped.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def fold_frozen_batch_norm(network: nn.Module) -> None:
    for pair in _pairs(network):
        pair.conv.forward, pair.norm.forward = pair.convolve, pair.normalise


def fold_for_good(network: nn.Module) -> None:
    """For a network that will never train: the kernels are changed once, and the BatchNorm layers go."""
    for pair in _pairs(network):
        pair.conv.weight, pair.conv.bias = (nn.Parameter(tensor, requires_grad=False) for tensor in pair.folded())
        pair.norm.forward = pair.activate


def _pairs(network: nn.Module) -> Iterator[_Pair]:
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return
    try:
        graph = _Tracer().trace(network)
    except fx.proxy.TraceError, TypeError, RuntimeError:
        return  # Without a graph there is no proof that a convolution feeds only its BatchNorm.
    calls: dict[fx.Node, Any] = {
        node: network.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"
    }
    called = list(calls.values())
    for node, conv in calls.items():
        norm: Any = calls.get(next(iter(node.users))) if len(node.users) == 1 else None
        if type(conv) is nn.Conv2d and _is_plain(norm) and called.count(conv) == called.count(norm) == 1:
            yield _Pair(network, str(node.target), str(next(iter(node.users)).target))


def _is_plain(norm: nn.Module | None) -> bool:
    known = type(norm) is nn.BatchNorm2d or type(norm).__name__ == "BatchNormAct2d"
    return known and isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats


def _links(module: nn.Module, path: str) -> list[tuple[nn.Module, str, nn.Module]]:
    """Each parent on the path, with its child's name and the child."""
    name, _, rest = path.partition(".")
    child = module.get_submodule(name)
    return [(module, name, child), *(_links(child, rest) if rest else [])]


class _Pair:
    """The two layers' forward methods. A deep copy of the network gets pairs of its own."""

    def __init__(self, network: nn.Module, conv_path: str, norm_path: str) -> None:
        self.conv: Any = network.get_submodule(conv_path)
        self.norm: Any = network.get_submodule(norm_path)
        conv_links, norm_links = _links(network, conv_path), _links(network, norm_path)
        self.links = [link for link in conv_links + norm_links if (link in conv_links) != (link in norm_links)]
        """From the module that holds both layers down to each."""

    def is_folded(self) -> bool:
        frozen = not self.norm.training and self.norm.running_mean is not None
        return frozen and all(parent._modules.get(name) is child for parent, name, child in self.links)

    def convolve(self, x: Tensor) -> Tensor:
        return self.conv._conv_forward(x, *self.folded()) if self.is_folded() else nn.Conv2d.forward(self.conv, x)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The kernel and bias that do the work of both layers."""
        conv, norm = self.conv, self.norm
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        offset = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
        return conv.weight * scale[:, None, None, None], norm.bias + offset * scale

    def normalise(self, x: Tensor) -> Tensor:
        return self.activate(x) if self.is_folded() else type(self.norm).forward(self.norm, x)

    def activate(self, x: Tensor) -> Tensor:
        for child in self.norm.children():  # Timm's BatchNormAct2d holds its dropout and activation.
            x = child(x)
        return x
