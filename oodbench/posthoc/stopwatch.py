"""Timing a method as if nothing were cached."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from oodbench.core.deferred import torch


def clock() -> float:
    """Seconds on a GPU. On a CPU core-seconds, which other jobs on the machine hardly disturb."""
    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


class Stopwatch:
    def __init__(self) -> None:
        self._offset = 0.0

    def read(self) -> float:
        return clock() + self._offset

    def charge(self, seconds: float) -> None:
        """For work that a cache spared."""
        self._offset += seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is done once, whatever the number of test images."""
        before = self.read()
        yield
        self._offset = before - clock()
