"""Hu et al., LoRA: Low-Rank Adaptation of Large Language Models, ICLR 2022, through peft."""

import re
from typing import Any

import torch
from torch import nn

from oodbench.core.errors import UserError

_PROJECTION = re.compile(r"(?!attn_?pool).*\.(qkv|q|kv|k|v|[qkv]_proj)")
"""A ResNet's single pooling by attention does not make it a transformer."""


def add_lora(network: nn.Module, rank: int, alpha: float, example: torch.Tensor) -> None:
    """To the query, key and value projections, or to the convolutions of a network with none. The rest is frozen."""
    from peft import LoraConfig, inject_adapter_in_model

    modules, called = dict(network.named_modules()), _called(network, example)
    linear = [name for name, module in modules.items() if type(module) is nn.Linear and _PROJECTION.fullmatch(name)]
    if unreachable := [name for name in linear if modules[name] not in called]:
        raise UserError(f"LoRA cannot adapt this backbone, which reads the weight of {unreachable[0]} directly")
    fused = [name for name, _ in network.named_parameters() if name.endswith(".attn.in_proj_weight")]
    convolutions = [name for name, m in modules.items() if type(m) is nn.Conv2d and m.groups == 1 and m in called]
    layers = linear if linear or fused else convolutions
    if not layers + fused:
        raise UserError("this backbone has no attention layer or plain convolution for LoRA to adapt")
    pattern: Any = "|".join(map(re.escape, layers)) or []
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=pattern, target_parameters=fused or None)
    inject_adapter_in_model(config, network)


@torch.no_grad()
def _called(network: nn.Module, example: torch.Tensor) -> set[nn.Module]:
    """Peft adapts a layer by wrapping its call."""
    called: set[nn.Module] = set()
    with nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.add(module)):
        network.eval()(example)
    return called


def merge_lora(network: nn.Module) -> None:
    """Add each product of factors to its weight, and leave the plain network."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(network.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            network.set_submodule(name, module.get_base_layer())
    network.requires_grad_()
