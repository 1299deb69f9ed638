"""Getting arrays to the device without making it wait."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

OPEN_FILES = 256
"""How many memory maps a reader keeps. Each holds a file descriptor, and there may be hundreds of domains."""
_AHEAD = 2


def prefetched[T, U](load: Callable[[T], U], keys: Iterable[T]) -> Iterator[U]:
    with ThreadPoolExecutor(_AHEAD, "prefetch") as pool:
        yield from pool.map(load, keys, buffersize=_AHEAD)


def staged(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays joined in a host tensor that can be copied to the device without waiting."""
    if device.type != "cuda":
        return torch.from_numpy(np.concatenate(arrays))
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), torch.from_numpy(arrays[0]).dtype
    tensor = torch.empty(shape, dtype=dtype, pin_memory=True)
    np.concatenate(arrays, out=tensor.numpy())
    return tensor


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA can safely copy without waiting."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def as_floats(pixels: Tensor, device: torch.device) -> Tensor:
    """Uint8 [n, height, width, channels] to floats in [0, 1], [n, channels, height, width]."""
    return moved(pixels, device).permute(0, 3, 1, 2).float().div_(255)
