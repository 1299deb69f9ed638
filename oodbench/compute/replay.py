"""Recording work on a GPU once, as a CUDA graph, so that repeating it costs one launch instead of hundreds."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Work = Callable[[Tensors], Tensors]

_REHEARSALS = 2
"""Plain calls before the recording. The first also creates optimiser state and picks kernels."""
log = logging.getLogger(__name__)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class Replays:
    """A replay runs none of the work's Python.

    So for one key and one set of input shapes, the work must always launch the same kernels on the
    same lasting tensors. On a CPU it is simply called.
    """

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._unrecordable: set[Hashable] = set()

    def run(self, key: Hashable, work: Work, inputs: Tensors) -> Tensors:
        if not all(tensor.is_cuda for tensor in inputs.values()) or os.environ.get("OODBENCH_CUDA_GRAPHS") == "0":
            return work(inputs)
        key = (key, *((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()))
        self._calls[key] += 1
        if key in self._unrecordable:
            return work(inputs)
        if self._calls[key] <= _REHEARSALS:
            return self._rehearse(key, work, inputs)
        if key not in self._recordings:
            self._recordings[key] = self._record(work, inputs)
        recording = self._recordings[key]
        for name, tensor in inputs.items():
            recording.inputs[name].copy_(tensor)
        recording.graph.replay()
        return {name: tensor.clone() for name, tensor in recording.outputs.items()}

    def _rehearse(self, key: Hashable, work: Work, inputs: Tensors) -> Tensors:
        stream, mode = _recording_stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(stream):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outputs = work(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream().wait_stream(stream)
        for warning in caught:
            if "synchroniz" not in str(warning.message).lower():
                warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        waits = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
        if waits and self._calls[key] == _REHEARSALS:
            log.info("Not using a CUDA graph, as %s:%d waits for the GPU", waits[0].filename, waits[0].lineno)
            self._unrecordable.add(key)
        return outputs

    def _record(self, work: Work, inputs: Tensors) -> _Recording:
        graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in inputs.items()}
        # Outputs are copied out at once, so all the graphs can work in the same memory.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        # Loader threads go on pinning memory meanwhile.
        with torch.cuda.graph(graph, pool, _recording_stream(), capture_error_mode="thread_local"):
            outputs = work(inputs)
        return _Recording(graph, inputs, outputs)


@cache
def _recording_stream() -> torch.cuda.Stream:
    """The default stream cannot be recorded."""
    return torch.cuda.Stream()
