"""Torch, imported at first use.

Planning a sweep reads every algorithm's search space. Algorithms take torch from here, so that
planning does not wait seconds for it.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["F", "nn", "torch"]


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
