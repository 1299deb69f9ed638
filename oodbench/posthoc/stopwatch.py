"""Timing a method as if nothing were cached."""

from collections.abc import Iterator
from contextlib import contextmanager

from oodbench.compute.clock import clock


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
