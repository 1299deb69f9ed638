"""Job folders: markers, locks, and the state of every job of a plan."""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import write_json, write_text
from oodbench.jobs.graph import Job, Plan

State = Literal["done", "diverged", "partial", "running", "queued", "failed", "blocked", "pending"]
FINISHED: tuple[State, ...] = ("done", "diverged", "partial")
LIVE: tuple[State, ...] = ("running", "queued")
REOPENED: tuple[State, ...] = ("failed", "blocked", "partial")
LAUNCHER_ADDRESS = layout.SWEEP / "launcher.json"
_LAUNCHER_LOCK = layout.SWEEP / "launcher.lock"
_RECORD_FILES = (layout.RESULTS, layout.SELECTION, layout.DSI_RESULTS, layout.EXPANSION)


def mark_done(folder: Path, partial: bool) -> None:
    """`partial` means that some input had failed, so the job is redone at the next launch."""
    sizes = {name: (folder / name).stat().st_size for name in _RECORD_FILES if (folder / name).exists()}
    state = "diverged" if (folder / layout.DIVERGED).exists() else "partial" if partial else "done"
    write_json(folder / layout.DONE, {"state": state, "sizes": sizes})


def finished_state(folder: str | Path) -> State | None:
    """None unless the marker is there and the records that it vouches for are whole."""
    try:
        with open(os.path.join(folder, layout.DONE), "rb") as file:
            marker = json.loads(file.read())
        whole = all(os.path.getsize(os.path.join(folder, name)) == size for name, size in marker["sizes"].items())
    except (FileNotFoundError, ValueError):
        return None
    return marker["state"] if whole else None


def mark_failed(folder: Path, message: str) -> None:
    with suppress(OSError):  # The failure may be a full disk, and the launcher reports it anyway.
        write_text(folder / layout.FAILED, message + "\n")


def failure(folder: Path) -> str:
    for name in (layout.FAILED, layout.DIVERGED):
        if (folder / name).exists():
            return (folder / name).read_text(encoding="utf-8").strip()
    return "it ended without a result: killed, out of memory or cancelled"


def job_lock(folder: Path) -> FileLock:
    """Held by the process that runs the job. The system frees it however that process ends."""
    return FileLock(folder / layout.LOCK)


def is_held(lock: FileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True
    except OSError:
        return False  # A read-only copy of the folder.


def launcher_lock(root: Path) -> FileLock:
    return FileLock(root / _LAUNCHER_LOCK)


@contextmanager
def sole_launcher(root: Path, wait_seconds: float = 0.5) -> Iterator[None]:
    (root / layout.SWEEP).mkdir(parents=True, exist_ok=True)
    try:
        held = launcher_lock(root).acquire(timeout=wait_seconds)
    except Timeout:
        raise UserError(f"another launcher is working in {root}; wait for it, or run 'cancel'") from None
    with held:
        (root / LAUNCHER_ADDRESS).unlink(missing_ok=True)
        with suppress(OSError):  # On a full disk, deleting must still work.
            write_json(root / LAUNCHER_ADDRESS, {"host": socket.gethostname(), "pid": os.getpid()})
        yield


def states(root: Path, plan: Plan, scheduled: Mapping[str, State]) -> dict[str, State]:
    """By job key. `scheduled` is what SLURM says of the jobs that it was given."""
    folders = set(os.listdir(root))
    folders |= {
        f"{stage}/{name}" for stage in {job.stage for job in plan.jobs} & folders for name in os.listdir(root / stage)
    }
    found: dict[str, State] = {}
    for job in plan.jobs:
        state = _own_state(os.path.join(root, job.key)) if job.key in folders else None
        state = state or scheduled.get(job.key, "pending")
        if state in ("pending", "failed") and _is_blocked(job, found):
            state = "blocked"
        found[job.key] = state
    return found


def _own_state(folder: str) -> State | None:
    if state := finished_state(folder):
        return state
    if os.path.exists(os.path.join(folder, layout.FAILED)):
        return "failed"
    return "running" if is_held(job_lock(Path(folder))) else None


def _is_blocked(job: Job, found: Mapping[str, State]) -> bool:
    return not job.can_run_without(sum(found[key] in ("failed", "blocked") for key in job.needs))


def reopen(root: Path, found: Mapping[str, State]) -> None:
    """Make failed jobs pending again, and with them whatever finished without their results."""
    for key, state in found.items():
        if state in REOPENED:
            (root / key / layout.FAILED).unlink(missing_ok=True)
            (root / key / layout.DONE).unlink(missing_ok=True)
