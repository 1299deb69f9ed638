"""What a sweep has handed to SLURM, and what SLURM says of it.

The queue tells only what is alive. Whether a job finished is always read from its folder.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import read_json, write_json
from oodbench.jobs.store import REOPENED, State

JOB_NAME = "oodbench"
LOGS = layout.SWEEP / "slurm"
_LEDGER = layout.SWEEP / "submitted.json"
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "REVOKED",
    "TIMEOUT",
}


_LASTING_REASON = re.compile(r"held|^Partition\w*(Limit|Config)|^Bad|^Invalid|PerJob", re.IGNORECASE)


def slurm_command(*arguments: str) -> str:
    if not shutil.which(arguments[0]):
        raise UserError(f"SLURM's {arguments[0]} is not on the PATH")
    result = subprocess.run(arguments, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"{arguments[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def site_settings() -> dict[str, str]:
    return dict(re.findall(r"^(\w+)\s*= (.*)$", slurm_command("scontrol", "show", "config"), re.MULTILINE))


class Ledger:
    def __init__(self, root: Path) -> None:
        self._root = root
        saved = read_json(root / _LEDGER) if (root / _LEDGER).exists() else {}
        self.tasks: dict[str, list[str]] = saved.get("tasks", {})
        """The keys of the jobs in each SLURM job or array element."""
        self.relay: str | None = saved.get("relay")
        """The SLURM job that will submit what did not fit."""
        self._users = sorted({*saved.get("users", []), os.getuid()})
        self.alive: dict[str, State] = {}
        self.stuck: set[str] = set()
        """Reasons for waiting that will not pass by themselves."""
        submitted = bool(self.tasks or self.relay)
        self.is_blind = submitted and not shutil.which("squeue")
        if submitted and not self.is_blind:
            users = f"--user={','.join(map(str, self._users))}"
            listing = slurm_command(
                "squeue", "--noheader", "--all", "--array", "--states=all", users, "--format=%i|%T|%r|%j"
            )
            for task, state, reason, name in (line.split("|", 3) for line in listing.splitlines()):
                if state not in _ENDED and name.startswith(JOB_NAME) and (task in self.tasks or task == self.relay):
                    self.alive[task] = "queued" if state == "PENDING" else "running"
                    if state == "PENDING" and _LASTING_REASON.search(reason):
                        self.stuck.add(reason)

    def save(self) -> None:
        write_json(self._root / _LEDGER, {"tasks": self.tasks, "relay": self.relay, "users": self._users})

    def scheduled(self) -> dict[str, State]:
        """A job whose task has left the queue counts as failed, unless its folder says otherwise."""
        gone: State = "pending" if self.is_blind else "failed"
        return {key: self.alive.get(task, gone) for task, keys in self.tasks.items() for key in keys}

    def logs(self) -> dict[str, Path]:
        return {key: self._root / LOGS / f"{task}_0_log.out" for task, keys in self.tasks.items() for key in keys}

    def forget(self, found: dict[str, State]) -> None:
        """Drop what has ended or failed, so that it can be submitted again."""
        self.relay = None
        self.tasks = {
            task: [key for key in keys if found.get(key) not in REOPENED]
            for task, keys in self.tasks.items()
            if task in self.alive
        }

    def cancel(self, tasks: list[str]) -> None:
        if tasks:
            slurm_command("scancel", *tasks)


def array_of(task: str) -> str:
    return task.partition("_")[0]
