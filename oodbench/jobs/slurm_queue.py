"""What a sweep has handed to SLURM, and what SLURM says of it.

The queue tells only what is alive. Whether a job finished is always read from its folder.
"""

import re
import shutil
import subprocess
from pathlib import Path

from oodbench import layout
from oodbench.errors import UserError
from oodbench.files import read_json, write_json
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
        saved = read_json(root / _LEDGER) if (root / _LEDGER).exists() else {"tasks": {}, "relay": None}
        self.tasks: dict[str, list[str]] = saved["tasks"]
        """The keys of the jobs in each SLURM job or array element."""
        self.relay: str | None = saved["relay"]
        """The SLURM job that will submit what did not fit."""
        self.alive: dict[str, State] = {}
        # Without SLURM's commands, this is a copy of the folder on another machine.
        if (self.tasks or self.relay) and shutil.which("squeue"):
            listing = slurm_command("squeue", "--noheader", "--me", "--array", "--states=all", "--format=%i|%T|%j")
            for task, state, name in (line.split("|", 2) for line in listing.splitlines()):
                if state not in _ENDED and name.startswith(JOB_NAME) and (task in self.tasks or task == self.relay):
                    self.alive[task] = "queued" if state == "PENDING" else "running"

    def save(self) -> None:
        write_json(self._root / _LEDGER, {"tasks": self.tasks, "relay": self.relay})

    def scheduled(self) -> dict[str, State]:
        """A job whose task has left the queue counts as failed, unless its folder says otherwise."""
        return {key: self.alive.get(task, "failed") for task, keys in self.tasks.items() for key in keys}

    def logs(self) -> dict[str, Path]:
        return {key: self._root / LOGS / f"{task}_0_log.out" for task, keys in self.tasks.items() for key in keys}

    def forget(self, found: dict[str, State]) -> None:
        """Drop what has ended or failed, so that it can be submitted again."""
        self.tasks = {
            task: [key for key in keys if found.get(key) not in REOPENED]
            for task, keys in self.tasks.items()
            if task in self.alive
        }

    def cancel(self, tasks: list[str]) -> None:
        if tasks:
            slurm_command("scancel", *dict.fromkeys(map(array_of, tasks)))


def array_of(task: str) -> str:
    return task.partition("_")[0]
