"""Job folders: markers, locks, and the state of every job of a plan."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import Timeout

from oodbench.core import layout, locks
from oodbench.core.errors import UserError
from oodbench.core.files import write_json, write_text
from oodbench.core.scratch import process_space, remove_scratch
from oodbench.jobs.graph import Job, Labels, Plan
from oodbench.results.markers import Marker, read_marker

State = Literal["done", "diverged", "pruned", "partial", "running", "queued", "failed", "blocked", "pending"]
FINISHED: tuple[State, ...] = ("done", "diverged", "pruned", "partial")
LIVE: tuple[State, ...] = ("running", "queued")
REOPENED: tuple[State, ...] = ("failed", "blocked", "partial")
LAUNCHER_ADDRESS = layout.SWEEP / "launcher.json"
LAUNCHER_LOCK = layout.SWEEP / "launcher.lock"


def add_files(folder: Path, files: Labels) -> None:
    """Those that the folder lacks."""
    for name, values in files.items():
        if not os.path.exists(os.path.join(folder, name)):
            write_json(folder / name, values)


def finished_state(folder: str | Path) -> State | None:
    marker = read_marker(folder)
    return marker and marker.state


def unmark(folder: Path) -> None:
    for marker in (layout.DONE, layout.FAILED):
        (folder / marker).unlink(missing_ok=True)


def mark_failed(folder: Path, message: str) -> None:
    with suppress(OSError):  # The failure may be a full disk, and the launcher reports it anyway.
        write_text(folder / layout.FAILED, message + "\n")


def failure(folder: Path) -> str:
    for name in (layout.FAILED, layout.DIVERGED):
        if (folder / name).exists():
            return (folder / name).read_text(encoding="utf-8").strip()
    return "it ended without a result: killed, out of memory or cancelled"


def job_lock(folder: Path, wait_seconds: float = float("inf")) -> AbstractContextManager[None]:
    """Held by the process that runs the job."""
    return locks.holding(folder / layout.LOCK, wait_seconds)


@contextmanager
def sole_launcher(root: Path, wait_seconds: float = 0.5) -> Iterator[None]:
    (root / layout.SWEEP).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(locks.holding(root / LAUNCHER_LOCK, wait_seconds))
        except Timeout:
            message = f"another launcher is working in {root}; wait for it, or run 'cancel'"
            if locks.is_held_elsewhere(root / LAUNCHER_LOCK):
                message += f". It is on another machine: if it was killed, try again in {locks.CLAIM_SECONDS} seconds"
            raise UserError(message) from None
        (root / LAUNCHER_ADDRESS).unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, deleting must still work.
            address = {"host": socket.gethostname(), "pid": os.getpid(), "process_space": process_space()}
            write_json(root / LAUNCHER_ADDRESS, address)
        yield


def job_folders(root: Path, plan: Plan) -> set[str]:
    """The keys that have a folder. A few listings spare a look for every job that never started."""
    names = set(os.listdir(root))
    stages = {job.stage for job in plan.jobs} & names
    return names | {f"{stage}/{name}" for stage in stages for name in os.listdir(root / stage)}


def states(root: Path, plan: Plan, scheduled: Mapping[str, State]) -> dict[str, State]:
    """By job key. `scheduled` is what SLURM says of the jobs that it was given.

    A job that finished is pending again if one of its inputs is, or has been redone since.
    """
    present, found = job_folders(root, plan), dict[str, State]()
    # A select job also reads finished runs that only an earlier launch named.
    keys = {key for job in plan.jobs for key in (job.key, *job.needs)} & present
    markers = {key: marker for key in keys if (marker := read_marker(os.path.join(root, key)))}
    for job in plan.jobs:
        state: State | None = None
        if (marker := markers.get(job.key)) and is_current(job, marker, markers):
            state = marker.state
        elif markers.pop(job.key, None):
            state = scheduled[job.key] if scheduled.get(job.key) in LIVE else "pending"
        elif job.key in present:
            state = _unfinished_state(os.path.join(root, job.key))
        state = state or scheduled.get(job.key, "pending")
        if state in ("pending", "failed") and _is_blocked(job, found):
            state = "blocked"
        found[job.key] = state
    return found


def is_current(job: Job, marker: Marker, inputs: Mapping[str, Marker]) -> bool:
    """Whether a finished job was made from its inputs as they are now. `inputs` has the finished ones."""
    if not marker.was_made_from({key: inputs[key].stamp for key in job.needs if key in inputs}):
        return False
    return all(key in inputs for key in marker.inputs)


def _unfinished_state(folder: str) -> State | None:
    if os.path.exists(os.path.join(folder, layout.FAILED)):
        return "failed"
    return "running" if locks.is_held(Path(folder, layout.LOCK)) else None


def _is_blocked(job: Job, found: Mapping[str, State]) -> bool:
    return not job.can_run_without(sum(found.get(key) in ("failed", "blocked") for key in job.needs))


def tidy(root: Path, plan: Plan, found: Mapping[str, State]) -> None:
    """Delete what killed jobs left, on any machine and under any plan. Call it as the sole launcher."""
    for key in job_folders(root, plan):
        folder = root / key
        if found.get(key) in FINISHED:
            remove_scratch(folder)
            (folder / layout.SNAPSHOT).unlink(missing_ok=True)
        elif found.get(key) not in LIVE and (key in found or os.path.exists(folder / layout.JOB)):
            with suppress(Timeout), job_lock(folder, wait_seconds=0):
                remove_scratch(folder)
    remove_scratch(root / layout.SWEEP)


def reopen(root: Path, plan: Plan, found: Mapping[str, State]) -> None:
    """Make failed jobs pending again, and with them whatever finished without their results or is outdated."""
    for key in job_folders(root, plan) & found.keys():
        if found[key] in (*REOPENED, "pending"):
            unmark(root / key)
