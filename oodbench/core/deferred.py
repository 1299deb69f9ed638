"""Torch, imported at first use.

Planning a sweep reads every algorithm's search space. Algorithms take torch from here, so that
planning does not wait seconds for it.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Device", "Dtype", "F", "Tensor", "nn", "torch"]


class _DeferredModule:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._module_name), attribute)


if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import nn
else:
    torch = _DeferredModule("torch")
    nn = _DeferredModule("torch.nn")
    F = _DeferredModule("torch.nn.functional")

# For the fields of dataclasses and named tuples. Making one reads its annotations, but does not look into an alias.
type Tensor = torch.Tensor
type Device = torch.device
type Dtype = torch.dtype
