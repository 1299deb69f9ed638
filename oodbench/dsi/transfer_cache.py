"""Transferred images on disk. They depend on no classifier, so each is made once and shared by all."""

from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from oodbench.compute.tensor_files import load_tree, save_tree


def cached_transfers(path: Path, rows: Tensor, transfer: Callable[[Tensor], Tensor]) -> Tensor:
    """The images for these rows of one block. `transfer` is called for the rows that no job has needed yet."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        known, images = _read(path)
        missing = rows[~torch.isin(rows, known)]
        if len(missing):
            made = transfer(missing)
            known, order = torch.cat([known, missing]).sort()
            images = (torch.cat([images, made]) if len(images) else made)[order]
            save_tree(path, {"rows": known, "images": images})
    return images[torch.searchsorted(known, rows)]


def _read(path: Path) -> tuple[Tensor, Tensor]:
    try:
        stored = load_tree(path)
    except FileNotFoundError, SafetensorError:
        return torch.empty(0, dtype=torch.long), torch.empty(0)
    return stored["rows"], stored["images"]
