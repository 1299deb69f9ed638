"""Python's garbage collector, around work that makes many lasting objects."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes no cycles. Scanning many jobs or records again and again is much of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def spare_lasting_objects() -> None:
    """For oodbench's own processes. Scanning torch's objects, during its import and at exit, takes over a second."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100 * old)
    atexit.register(gc.freeze)
