"""Progress of a job's main loop: a bar on a terminal, or reports to whoever launched the job."""

import logging
from collections.abc import Callable, Iterator

listeners: list[Callable[[float], None]] = []


def count(description: str, stop: int, start: int = 0) -> Iterator[int]:
    from tqdm import tqdm  # Every command imports this file, and most show no bar.

    for position in tqdm(range(start, stop), description, total=stop, initial=start, disable=None):
        yield position
        for listener in listeners:
            listener((position + 1) / stop)


def show_log() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("oodbench").setLevel(logging.INFO)
