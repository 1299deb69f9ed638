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
RELAY_FAILURE = layout.SWEEP / "relay_failed"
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


_LASTING_REASON = re.compile(r"held|^Partition\w*(Limit|Config)|^Bad|^Invalid|PerJob|^QOSMin|NotAllowed", re.IGNORECASE)


_FILTER_VARIABLES = ("SQUEUE_", "SCANCEL_", "SCONTROL_", "SLURM_CLUSTERS")
"""A user's defaults for these commands would hide jobs from them, or make them ask questions."""


def slurm_command(cluster: str | None, name: str, *arguments: str) -> str:
    if not shutil.which(name):
        raise UserError(f"SLURM's {name} is not on the PATH")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(_FILTER_VARIABLES)}
    command = [name, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    if result.returncode:
        raise UserError(f"{name} failed: {' '.join(result.stderr.split())}")
    return result.stdout


def site_settings(cluster: str | None) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)\s*= (.*)$", slurm_command(cluster, "scontrol", "show", "config"), re.MULTILINE))


class Ledger:
    def __init__(self, root: Path) -> None:
        self._root = root
        saved = read_json(root / _LEDGER) if (root / _LEDGER).exists() else {}
        self.tasks: dict[str, list[str]] = saved.get("tasks", {})
        """The keys of the jobs in each SLURM job or array element."""
        self.relay: str | None = saved.get("relay")
        """The SLURM job that will submit what did not fit."""
        self.idle_relays: int = saved.get("idle_relays", 0)
        """How many relays in a row found no room, with none of the sweep's jobs in the queue."""
        self.cluster: str | None = saved.get("cluster")
        self._users = sorted({*saved.get("users", []), os.getuid()})
        self.alive: dict[str, State] = {}
        self.stuck: set[str] = set()
        """Reasons for waiting that will not pass by themselves."""
        submitted = bool(self.tasks or self.relay)
        self.is_blind = submitted and not shutil.which("squeue")
        if submitted and not self.is_blind:
            users = f"--user={','.join(map(str, self._users))}"
            options = "--noheader", "--all", "--array", "--states=all", users, "--format=%i|%T|%r|%j"
            # With --clusters there is a heading, whatever --noheader says.
            lines = (line.split("|", 3) for line in slurm_command(self.cluster, "squeue", *options).splitlines())
            for task, state, reason, name in (fields for fields in lines if len(fields) == 4):
                if state not in _ENDED and name.startswith(JOB_NAME) and (task in self.tasks or task == self.relay):
                    self.alive[task] = "queued" if state == "PENDING" else "running"
                    if state == "PENDING" and _LASTING_REASON.search(reason):
                        self.stuck.add(reason)

    def save(self) -> None:
        saved = {"tasks": self.tasks, "relay": self.relay, "idle_relays": self.idle_relays}
        write_json(self._root / _LEDGER, saved | {"cluster": self.cluster, "users": self._users})

    def scheduled(self) -> dict[str, State]:
        """A job whose task has left the queue counts as failed, unless its folder says otherwise."""
        gone: State = "pending" if self.is_blind else "failed"
        return {key: self.alive.get(task, gone) for task, keys in self.tasks.items() for key in keys}

    def logs(self) -> dict[str, Path]:
        return {key: self.log_of(task) for task, keys in self.tasks.items() for key in keys}

    def log_of(self, task: str) -> Path:
        return self._root / LOGS / f"{task}_0_log.out"

    def relay_failure(self) -> str:
        path = self._root / RELAY_FAILURE
        return path.read_text(encoding="utf-8").strip() if path.exists() else "it was cancelled or killed, or crashed"

    def forget(self, found: dict[str, State]) -> None:
        """Drop what has ended or failed, so that it can be submitted again."""
        self.relay, self.idle_relays = None, 0
        self.tasks = {
            task: [key for key in keys if found.get(key) not in REOPENED]
            for task, keys in self.tasks.items()
            if task in self.alive
        }

    def cancel(self, tasks: list[str]) -> None:
        if tasks:
            slurm_command(self.cluster, "scancel", *tasks)


def array_of(task: str) -> str:
    return task.partition("_")[0]
