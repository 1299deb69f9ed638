"""Progress of a job's main loop: a bar on a terminal, or reports to whoever launched the job."""

import logging
import threading
from collections.abc import Callable, Iterator

from tqdm import tqdm

listeners: list[Callable[[float], None]] = []


def count(description: str, stop: int, start: int = 0) -> Iterator[int]:
    for position in tqdm(range(start, stop), description, total=stop, initial=start, disable=None):
        yield position
        for listener in listeners:
            listener((position + 1) / stop)


def set_up_output() -> None:
    """It holds for the whole process, so call it only in oodbench's own: workers and commands."""
    # The default lock starts a helper process, which warns of a leak when a worker is ended.
    tqdm.set_lock(threading.RLock())
    logging.basicConfig(format="%(message)s")
    logging.getLogger("oodbench").setLevel(logging.INFO)
