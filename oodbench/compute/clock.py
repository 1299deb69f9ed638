"""The time that work takes on this process's device."""

import time

from oodbench.core.deferred import torch


def clock() -> float:
    """Seconds on a GPU. On a CPU core-seconds, which other jobs on the machine hardly disturb."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
