"""A bounded pool of warm worker processes that runs a plan on this machine."""

import heapq
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from pydantic_core import to_json
from tqdm import tqdm

from oodbench.compute import machine
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Plan
from oodbench.jobs.stages import STAGES
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import has_frozen_backbone

_MEMORY_PER_WORKER = 8 * 2**30
_MEMORY_PER_SMALL_WORKER = 2 * 2**30
_MEMORY_PER_FROZEN_WORKER = 3 * 2**29
_SMALL_IMAGE = 64
_SECONDS_TO_SAVE = 30
_LIGHT_JOB_WEIGHT = 0.02
_SECONDS_BETWEEN_LINES = 60.0


def worker_environments(sweep: Sweep, plan: Plan) -> list[dict[str, str]]:
    """One per worker. They follow from the whole plan, not from what is left of it, because a CPU's
    results depend on the thread count and a relaunch must reproduce them."""
    cores, gpus = machine.available_cores(), machine.visible_gpus()
    if sweep.command_launcher == "multi_gpu" and not gpus:
        raise UserError("the multi_gpu launcher found no GPU; check CUDA_VISIBLE_DEVICES")
    gpus = gpus if sweep.command_launcher == "multi_gpu" else gpus[:1]
    runs = [job for job in plan.jobs if job.stage == "train"]
    room = machine.memory_bytes() // max(map(_memory_of, runs), default=_MEMORY_PER_SMALL_WORKER)
    on_a_mac = machine.may_use_apple_gpu()
    count = sweep.workers or (len(gpus) or on_a_mac) * sweep.jobs_per_gpu or max(1, min(cores, room, len(runs)))
    share = machine.environment_for(max(1, cores // count))
    if on_a_mac:  # The CPU stands in for the operators that Apple's GPUs lack.
        return [{**share, "PYTORCH_ENABLE_MPS_FALLBACK": "1"}] * count
    return [{**share, "CUDA_VISIBLE_DEVICES": gpus[worker % len(gpus)] if gpus else ""} for worker in range(count)]


def _memory_of(run: Job) -> int:
    if has_frozen_backbone(run.spec["hparams"]):
        return _MEMORY_PER_FROZEN_WORKER
    return _MEMORY_PER_SMALL_WORKER if run.spec["protocol"]["image_size"] <= _SMALL_IMAGE else _MEMORY_PER_WORKER


class _Worker:
    def __init__(
        self, environment: dict[str, str], replies: SimpleQueue[tuple[_Worker, dict[str, Any] | None]]
    ) -> None:
        self.environment = environment
        self.job: Job | None = None
        self.progress = 0.0
        # In its own session, Ctrl-C reaches the launcher alone, which then stops the workers in order.
        self.process = subprocess.Popen(
            [sys.executable, "-m", "oodbench.jobs.launchers.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,
        )

        def listen() -> None:
            assert self.process.stdout
            with self.process.stdout as lines:
                for line in lines:
                    replies.put((self, json.loads(line)))
            replies.put((self, None))

        threading.Thread(target=listen, daemon=True).start()

    def start(self, job: Job, root: Path, plan: Plan) -> None:
        assert self.process.stdin
        self.job, self.progress = job, 0.0
        with suppress(BrokenPipeError):  # The listener reports the death.
            self.process.stdin.write(to_json({"job": job, "root": root, "runtime": plan.runtime}) + b"\n")
            self.process.stdin.flush()

    def close(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if code == -signal.SIGKILL:
            return (
                "its process was killed (SIGKILL), most often for want of memory; try fewer workers or a smaller batch"
            )
        return f"its process ended with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}"


class _Frontier:
    """Hands out jobs whose inputs are settled, and settles as blocked the ones that cannot run."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        keys = {job.key for job in jobs}
        self._dependents = defaultdict(list)
        self._waiting: Counter[int] = Counter()
        self._failed: Counter[int] = Counter()
        for position, job in enumerate(jobs):
            for key in keys.intersection(job.needs):
                self._dependents[key].append(position)
                self._waiting[position] += 1
        self._ready = [position for position in range(len(jobs)) if not self._waiting[position]]

    def pop(self) -> Job | None:
        return self._jobs[heapq.heappop(self._ready)] if self._ready else None

    def settle(self, job: Job, failed: bool) -> list[Job]:
        """The job and all that its failure blocks."""
        settled = [job]
        for position in self._dependents[job.key]:
            self._waiting[position] -= 1
            self._failed[position] += failed
            if self._waiting[position] == 0:
                if self._jobs[position].can_run_without(self._failed[position]):
                    heapq.heappush(self._ready, position)
                else:
                    settled += self.settle(self._jobs[position], failed=True)
        return settled


def run_locally(root: Path, plan: Plan, found: Mapping[str, store.State], environments: list[dict[str, str]]) -> None:
    jobs = [job for job in plan.jobs if found[job.key] not in store.FINISHED]
    frontier, free = _Frontier(jobs), list(reversed(environments))
    replies: SimpleQueue[tuple[_Worker, dict[str, Any] | None]] = SimpleQueue()
    workers: list[_Worker] = []
    settled: list[Job] = []
    settled_weight = 0.0
    bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left"
    bar = tqdm(total=sum(map(_weight, jobs)) * (1 + 1e-9), bar_format=bar_format, smoothing=0, disable=None)
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    try:
        while len(settled) < len(jobs):
            idle = [worker for worker in workers if worker.job is None]
            while (idle or free) and (job := frontier.pop()):
                if not idle:
                    workers.append(_Worker(free.pop(), replies))
                (idle.pop() if idle else workers[-1]).start(job, root, plan)
            if time.monotonic() >= next_line:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                _show_running(bar, f"[{len(settled)}/{len(jobs)}]", workers)
            try:
                worker, reply = replies.get(timeout=max(0, next_line - time.monotonic()))
            except Empty:
                continue
            if worker not in workers:
                continue
            if reply is None:
                reply = {"error": worker.cause_of_death()}
                if worker.job:
                    store.mark_failed(root / worker.job.key, reply["error"])
            if reply.get("error"):
                # A job that raised may have left the process in any state, such as with a broken CUDA context.
                worker.close()
                workers.remove(worker)
                free.append(worker.environment)
            if "progress" in reply:
                worker.progress = reply["progress"]
            elif worker.job:
                job, worker.job = worker.job, None
                newly = frontier.settle(job, failed=bool(reply["error"]))
                settled += newly
                settled_weight += sum(map(_weight, newly))
                _announce(bar, f"[{len(settled)}/{len(jobs)}]", job, reply["error"], root)
            bar.set_description_str(f"{len(settled)}/{len(jobs)} jobs", refresh=False)
            bar.update(settled_weight + sum(w.progress * _weight(w.job) for w in workers if w.job) - bar.n)
    finally:
        bar.close()
        _stop(workers)


def _weight(job: Job) -> float:
    return 1 if STAGES[job.stage].uses_gpu else _LIGHT_JOB_WEIGHT


def _announce(bar: tqdm, tally: str, job: Job, error: str | None, root: Path) -> None:
    if error:
        bar.write(f"{tally} {job.stage} {job.label} failed: {error} (see {root / job.key / layout.LOG})", sys.stderr)
    elif bar.disable:
        print(f"{tally} finished {job.stage} {job.label}", file=sys.stderr)


def _show_running(bar: tqdm, tally: str, workers: list[_Worker]) -> None:
    """Stands in for the bar where the output is not a terminal."""
    if bar.disable:
        running = (f"{w.job.stage} {w.job.label} ({w.progress:.0%})" for w in workers if w.job)
        print(f"{tally} running {'; '.join(running)}", file=sys.stderr)


def _stop(workers: list[_Worker]) -> None:
    """Busy workers get a while to save their state; a second Ctrl-C cuts that short."""
    try:
        busy = [worker.process for worker in workers if worker.job]
        for process in busy:
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        for process in busy:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.close()
