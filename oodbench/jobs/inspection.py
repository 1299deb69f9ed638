"""Looking at a launched sweep, stopping it, and clearing its unfinished jobs."""

import os
import shutil
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from oodbench.core import layout, locks
from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.core.scratch import process_space
from oodbench.core.wording import counted
from oodbench.jobs import store
from oodbench.jobs.graph import Plan
from oodbench.jobs.launchers.slurm_queue import Ledger

_MAX_LISTED = 20
_SECONDS_TO_STOP = 90


def status(root: Path) -> str:
    plan, ledger = Plan.load(root), Ledger(root)
    return describe_states(root, plan, store.states(root, plan, ledger.scheduled()), ledger)


def describe_states(root: Path, plan: Plan, found: Mapping[str, store.State], ledger: Ledger) -> str:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for job in plan.jobs:
        counts[job.stage][found[job.key]] += 1
    lines = [
        f"{stage:<10} {', '.join(f'{count} {state}' for state, count in sorted(by_state.items()))}"
        for stage, by_state in counts.items()
    ]
    slurm_logs = ledger.logs() if "failed" in found.values() else {}
    for wanted in ("running", "failed", "diverged"):
        jobs = [job for job in plan.jobs if found[job.key] == wanted]
        for job in jobs[:_MAX_LISTED]:
            folder = root / job.key
            has_own_log = wanted != "failed" or (folder / layout.FAILED).exists()
            log = folder / layout.LOG if has_own_log else slurm_logs.get(job.key)
            reason = [] if wanted == "running" else [f"  {store.failure(folder)}"]
            lines += [f"{wanted}: {job.stage} {job.label}", *reason, f"  log: {log}"]
        if len(jobs) > _MAX_LISTED:
            lines.append(f"... and {len(jobs) - _MAX_LISTED} more {wanted}")
    if resumable := _resumable(root, plan, found):
        lines.append(f"{counted(resumable, 'pending job')} stopped partway and will resume from saved progress.")
    if "partial" in found.values():
        lines.append("Partial jobs went on without a failed run. Launching again retries it and redoes them.")
    if ledger.relay in ledger.alive:
        lines.append(f"SLURM job {ledger.relay} will submit the pending jobs.")
    elif ledger.is_blind:
        lines.append("Squeue is not on the PATH, so pending jobs may be queued on SLURM.")
    elif ledger.relay and "pending" in found.values():
        lines.append(f"SLURM job {ledger.relay} should have submitted the pending jobs, but has ended. Launch again.")
        lines += [f"  {ledger.relay_failure()}", f"  log: {ledger.log_of(ledger.relay)}"]
    if ledger.stuck:
        lines.append(
            f"SLURM is holding jobs back ({', '.join(sorted(ledger.stuck))}). Cancel, fix it and launch again."
        )
    return "\n".join(lines)


def _resumable(root: Path, plan: Plan, found: Mapping[str, store.State]) -> int:
    # One listing spares a look into the folder of every job that never started.
    present = set(os.listdir(root))
    started = (job.key for job in plan.jobs if job.key.partition("/")[0] in present)
    return sum(found[key] == "pending" and os.path.exists(os.path.join(root, key, layout.SNAPSHOT)) for key in started)


def cancel(root: Path) -> str:
    Plan.load(root)
    ledger = Ledger(root)
    if ledger.is_blind:
        raise UserError("this sweep was submitted to SLURM, whose squeue is not on the PATH")
    if not ledger.alive and locks.is_held(root / store.LAUNCHER_LOCK):
        address = read_json(root / store.LAUNCHER_ADDRESS)
        if address.get("process_space") != process_space():
            raise UserError(
                f"the launcher runs on {address['host']}, outside this machine or container; cancel it there"
            )
        os.kill(address["pid"], signal.SIGTERM)
        stopped = "Stopped the launcher. "
    else:
        stopped = ""
    # With the lock, no relay is halfway through submitting more.
    with store.sole_launcher(root, _SECONDS_TO_STOP):
        ledger = Ledger(root)
        cancelled = list(ledger.alive)
        ledger.cancel(cancelled)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while (still_alive := Ledger(root).alive) and time.monotonic() < deadline:
            time.sleep(1)
        if cancelled:
            # Cancelled jobs count as pending, not as failed.
            ledger.tasks = {
                task: keys for task, keys in ledger.tasks.items() if task in still_alive or task not in cancelled
            }
            ledger.relay = None
            ledger.save()
    if cancelled:
        stopped += f"Cancelled {counted(len(cancelled), 'SLURM job')}. "
    return f"{stopped}Launching again goes on from here." if stopped else "Nothing is running."


def delete_incomplete(root: Path, confirm: Callable[[int], bool]) -> int:
    """Delete the folders of this sweep's unfinished jobs that are not running or queued."""
    plan = Plan.load(root)
    with store.sole_launcher(root):
        found = store.states(root, plan, Ledger(root).scheduled())
        doomed = [root / key for key, state in found.items() if state not in (*store.FINISHED, *store.LIVE)]
        doomed = [folder for folder in doomed if folder.exists() and not (folder / layout.DONE).exists()]
        if not doomed or not confirm(len(doomed)):
            return 0
        deleted = 0
        for folder in doomed:
            with suppress(Timeout), store.job_lock(folder, wait_seconds=0):
                shutil.rmtree(folder)
                deleted += 1
        return deleted
