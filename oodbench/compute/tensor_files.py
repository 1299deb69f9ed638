"""Nested tensors and plain values in one safetensors file. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from oodbench.core.files import whole


def save_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    """By name alone, which the reports can read without torch."""
    with whole(path) as scratch:
        save_file(tensors, scratch, metadata)


def save_tree(path: Path, tree: Any) -> None:
    """Dicts, lists and tuples of tensors and JSON values."""
    tensors: dict[str, torch.Tensor] = {}

    def flatten(node: Any, name: str) -> Any:
        if isinstance(node, torch.Tensor):
            tensors[name] = node.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {"tensor": name}
        if isinstance(node, dict):
            return {"items": [[key, flatten(value, f"{name}/{key}" if name else key)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return [flatten(value, f"{name}/{position}") for position, value in enumerate(node)]
        return node

    structure = json.dumps(flatten(tree, ""))
    save_tensors(path, tensors, {"structure": structure})


def load_tree(path: Path) -> Any:
    with safe_open(path, "pt") as file:

        def rebuild(node: Any) -> Any:
            if isinstance(node, list):
                return [rebuild(value) for value in node]
            if isinstance(node, dict) and "tensor" in node:
                return file.get_tensor(node["tensor"]).clone()
            return {key: rebuild(value) for key, value in node["items"]} if isinstance(node, dict) else node

        return rebuild(json.loads(file.metadata()["structure"]))


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved)
    # Files hold contiguous tensors, but the fused optimiser reads moments in their parameter's layout.
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter).copy_(value)
