"""Timing a call, or a whole process with its peak memory and GPU load."""

import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil

from oodbench.compute.machine import visible_gpus
from oodbench.core.deferred import torch

_SHORTEST_PAUSE = 0.5
_PAUSE_PER_SAMPLING_SECOND = 100
"""Sampling dozens of loader processes takes real time, which must not slow what is being timed."""


class Failed(RuntimeError):
    pass


class Timing(NamedTuple):
    seconds: float
    gigabytes: float
    """Sampled proportional set size, so shared pages count once. A brief peak can be missed."""
    output: str
    gpu_load: list[int]
    """The percentage of the time in which the GPU was busy, five times a second."""


def module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def timed(command: Sequence[str], **options: Any) -> Timing:
    peak, pause = 0, _SHORTEST_PAUSE
    with tempfile.TemporaryFile("w+") as output, _gpu_load() as load:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
        while process.returncode is None:
            try:
                process.wait(pause)
            except subprocess.TimeoutExpired:
                before = time.process_time()
                peak = max(peak, _memory(process.pid))
                pause = max(_SHORTEST_PAUSE, _PAUSE_PER_SAMPLING_SECOND * (time.process_time() - before))
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise Failed(f"{' '.join(command)} failed:\n{text[-3000:]}")
    return Timing(seconds, peak / 1e9, text, load)


@contextmanager
def _gpu_load() -> Iterator[list[int]]:
    """The list is filled on leaving."""
    samples: list[int] = []
    if not (gpus := visible_gpus()):
        yield samples
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200", f"--id={gpus[0]}"]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += map(int, sampler.communicate()[0].split())


def _memory(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def call_seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The quickest of some calls in this process, with what they leave queued on a GPU."""

    def finished() -> None:
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return min(timeit.repeat(finished, "gc.enable()", number=1, repeat=calls))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
