"""Submitting a plan to SLURM as job arrays with dependencies.

What does not fit under the submit limit is left to a relay: a small job that waits for room and
submits the next part, so the sweep goes on without the user.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from oodbench.core.errors import UserError
from oodbench.core.files import write_text
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Plan
from oodbench.jobs.launchers.slurm_queue import (
    JOB_NAME,
    LOGS,
    RELAY_FAILURE,
    Ledger,
    array_of,
    site_settings,
    slurm_command,
)
from oodbench.jobs.launchers.slurm_task import Task
from oodbench.jobs.resources import Resources, SlurmSettings
from oodbench.jobs.stages import STAGES

log = logging.getLogger(__name__)

_OVER_A_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit")
"""Only the limit's own name tells: every refusal by a QOS ends with words about a "job submit limit"."""
_BUSY_CONTROLLER = re.compile(r"temporarily|timed out|Unable to contact", re.IGNORECASE)
_RELAY_MINUTES = 30
_RELAY_PATIENCE_SECONDS = 1200
_RETRY_SECONDS = 30
_MAX_IDLE_RELAYS = 24 * 60
"""They come a minute apart."""


class _NoRoom(UserError):
    pass


class _Refused(UserError):
    """Asking again would change nothing."""


def submit(root: Path, plan: Plan, ledger: Ledger) -> int:
    """Submit the pending jobs that fit; return how many are left to the relay."""
    found = store.states(root, plan, ledger.scheduled())
    pending = [job for job in plan.jobs if found[job.key] == "pending"]
    if not pending:
        return 0
    submitter = _Submitter(root, plan, ledger)
    # The relay goes first and on hold: once the site refuses a job, there would be no room for it.
    relay = ledger.relay = submitter.submit_held_relay()
    ledger.save()
    (root / RELAY_FAILURE).unlink(missing_ok=True)
    try:
        left = len(pending) - submitter.submit_in_order(pending)
        if left:
            # The question marks make it start when any one array has ended.
            arrays = dict.fromkeys(f"afterany:{array_of(task)}" for task in ledger.tasks if task in ledger.alive)
            ledger.idle_relays = 0 if arrays else ledger.idle_relays + 1
            ledger.save()
            if ledger.idle_relays > _MAX_IDLE_RELAYS:
                raise _Refused("the site's submit limit has left no room for a day; a sweep needs room for three jobs")
            condition = f"dependency={'?'.join(arrays)}" if arrays else "starttime=now+60"
            slurm_command(ledger.cluster, "scontrol", "update", f"jobid={relay}", condition)
            slurm_command(ledger.cluster, "scontrol", "release", relay)
            return left
    except BaseException:
        ledger.cancel([relay])
        raise
    ledger.cancel([relay])
    ledger.relay = None
    ledger.save()
    return 0


def _relay(root: Path) -> None:
    """Tries for a while, since the controller may be busy or the user's other jobs may leave no room."""
    deadline = time.monotonic() + _RELAY_PATIENCE_SECONDS
    while True:
        try:
            with store.sole_launcher(root, _RETRY_SECONDS):
                submit(root, Plan.load(root), Ledger(root))
            return
        except UserError as error:
            print(error)
            if isinstance(error, _Refused) or time.monotonic() > deadline:
                write_text(root / RELAY_FAILURE, f"{error}\n")
                raise
            time.sleep(_RETRY_SECONDS)


class _Submitter:
    def __init__(self, root: Path, plan: Plan, ledger: Ledger) -> None:
        self._root, self._plan, self._ledger = root, plan, ledger
        self._settings = SlurmSettings.parse(plan.slurm)
        site = site_settings(ledger.cluster)
        has_gpus = "gpu" in site.get("GresTypes", "").split(",")
        self._choices = {
            name: self._settings.for_stage(name, stage.uses_gpu, stage.is_light, has_gpus)
            for name, stage in STAGES.items()
        }
        self._choices["relay"] = self._choices["select"]
        # Other users need the controller's table too, and the next relay takes one place.
        capacity = max(2, min(self._settings.max_submitted, int(site["MaxJobCount"]) // 2)) - 1
        self._room = capacity - sum(task in ledger.tasks for task in ledger.alive)
        caps = [site["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", site.get("SchedulerParameters", ""))]
        # With half the capacity, one array runs while the relay replaces the other.
        self._array_size = max(1, min(*map(int, caps), capacity // 2))

    def submit_held_relay(self) -> str:
        return self._submit("relay", [partial(_relay, self._root)], hold=True, time=_RELAY_MINUTES)[0]

    def submit_in_order(self, pending: Sequence[Job]) -> int:
        """Stops at the first job that does not fit, so no job is ever queued ahead of its inputs."""
        ledger, submitted = self._ledger, 0
        for stage in STAGES:
            resources = self._choices[stage][0]
            packs = list(batched((job for job in pending if job.stage == stage), resources.pack, strict=False))
            array_by_key = {key: array_of(task) for task in ledger.alive for key in ledger.tasks.get(task, ())}
            while packs:
                array = packs[: max(0, min(self._array_size, self._room))]
                if not array:
                    return submitted
                inputs = {
                    array_by_key[key] for pack in array for job in pack for key in job.needs if key in array_by_key
                }
                dependency = {"dependency": "afterany:" + ":".join(sorted(inputs))} if inputs else {}
                tasks = [
                    Task(self._root, pack, self._plan.runtime, resources.cpus, bool(resources.gpus)) for pack in array
                ]
                try:
                    ids = self._submit(stage, tasks, **dependency)
                except _NoRoom:
                    self._array_size = len(array) // 2
                    continue
                for task, pack in zip(ids, array, strict=True):
                    ledger.tasks[task], ledger.alive[task] = [job.key for job in pack], "queued"
                ledger.save()
                submitted += sum(map(len, array))
                self._room -= len(array)
                del packs[: len(array)]
        return submitted

    def _submit(self, role: str, tasks: Sequence[Callable[[], None]], **options: Any) -> list[str]:
        choices, refusals = self._choices[role], []
        for resources in choices:
            try:
                ids = self._sbatch(role, resources, tasks, **options)
            except _Refused as refusal:
                if "invalid partition" in str(refusal).lower():  # A misspelt name, which no other choice should hide.
                    raise
                refusals.append(refusal)
                continue
            if refusals:
                partition = resources.options.get("partition", "the default partition")
                log.info("%s. It went to %s with other options.", refusals[0], partition)
                self._choices[role] = choices[len(refusals) :]
            return ids
        raise refusals[0]

    def _sbatch(
        self, role: str, resources: Resources, tasks: Sequence[Callable[[], None]], **options: Any
    ) -> list[str]:
        # A new executor each time, because submitit's parameters accumulate.
        executor = submitit.SlurmExecutor(self._root / LOGS, max_num_timeout=self._settings.max_timeouts)
        executor.update_parameters(
            job_name=f"{JOB_NAME}-{role}",
            cpus_per_task=resources.cpus,
            mem=resources.memory,
            time=resources.time,
            signal_delay_s=min(120, 10 * resources.time),
            array_parallelism=self._settings.max_running,
            stderr_to_stdout=True,
            wckey=None,  # Sites that enforce wckeys refuse submitit's own.
            # SLURM 22.05 does not pass this from sbatch on to srun.
            srun_args=[f"--cpus-per-task={resources.cpus}"],
            additional_parameters={**resources.options, "requeue": True, **options},
        )
        # The relay's own allocation must not leak into new jobs, and the environment must not override the sweep.
        kept = {name: value for name, value in os.environ.items() if name in ("SLURM_CONF", "SLURM_CONF_SERVER")}
        try:
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                return [job.job_id for job in executor.submit_array(list(tasks))]
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).split())
            message = f"SLURM refused a {role} job: {reason}"
            if _OVER_A_SUBMIT_LIMIT.search(reason):
                raise _NoRoom(message) from None
            raise (UserError if _BUSY_CONTROLLER.search(reason) else _Refused)(message) from None
        finally:
            self._remove_drafts()

    def _remove_drafts(self) -> None:
        """Submitit names a job's files by a random number until SLURM has accepted it, and leaves some behind."""
        for path in (self._root / LOGS).iterdir():
            if re.fullmatch(r"(\.?submission_file_)?[0-9a-f]{32}\.(pkl|sh)", path.name):
                path.unlink()
