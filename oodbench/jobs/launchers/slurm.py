"""Submitting a plan to SLURM as job arrays with dependencies.

What does not fit under the submit limit is left to a relay: a small job that waits for room and
submits the next part, so the sweep goes on without the user.
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from oodbench.core.errors import UserError
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Plan
from oodbench.jobs.launchers.slurm_queue import JOB_NAME, LOGS, Ledger, array_of, site_settings, slurm_command
from oodbench.jobs.launchers.slurm_task import Task
from oodbench.jobs.resources import Resources, SlurmSettings
from oodbench.jobs.stages import STAGES

_OVER_A_LIMIT = re.compile(r"submit limit|MaxSubmit|temporarily unavailable", re.IGNORECASE)
_RELAY_MINUTES = 30
_RELAY_WAIT_SECONDS = 600
_RETRY_SECONDS = 30


class _NoRoom(UserError):
    pass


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
    try:
        left = len(pending) - submitter.submit_in_order(pending)
        if left:
            # The question marks make it start when any one array has ended.
            arrays = dict.fromkeys(f"afterany:{array_of(task)}" for task in ledger.tasks if task in ledger.alive)
            condition = f"dependency={'?'.join(arrays)}" if arrays else "starttime=now+60"
            slurm_command("scontrol", "update", f"jobid={relay}", condition)
            slurm_command("scontrol", "release", relay)
            return left
    except BaseException:
        ledger.cancel([relay])
        raise
    ledger.cancel([relay])
    ledger.relay = None
    ledger.save()
    return 0


def _relay(root: Path) -> None:
    """Tries until its own time limit: the controller may be busy, or the user's other jobs may leave no room."""
    while True:
        try:
            with store.sole_launcher(root, _RELAY_WAIT_SECONDS):
                submit(root, Plan.load(root), Ledger(root))
            return
        except UserError as error:
            print(error)
            time.sleep(_RETRY_SECONDS)


class _Submitter:
    def __init__(self, root: Path, plan: Plan, ledger: Ledger) -> None:
        self._root, self._plan, self._ledger = root, plan, ledger
        self._settings = SlurmSettings.parse(plan.slurm)
        site = site_settings()
        self._has_gpus = "gpu" in site.get("GresTypes", "")
        # Other users need the controller's table too, and the next relay takes one place.
        capacity = max(2, min(self._settings.max_submitted, int(site["MaxJobCount"]) // 2)) - 1
        self._room = capacity - sum(task in ledger.tasks for task in ledger.alive)
        caps = [site["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", site.get("SchedulerParameters", ""))]
        # With half the capacity, one array runs while the relay replaces the other.
        self._array_size = max(1, min(*map(int, caps), capacity // 2))

    def _resources(self, stage: str) -> Resources:
        return self._settings.for_stage(stage, STAGES[stage].uses_gpu, STAGES[stage].is_light)

    def submit_held_relay(self) -> str:
        resources = self._resources("select")
        return self._submit("relay", resources, [partial(_relay, self._root)], hold=True, time=_RELAY_MINUTES)[0]

    def submit_in_order(self, pending: Sequence[Job]) -> int:
        """Stops at the first job that does not fit, so no job is ever queued ahead of its inputs."""
        ledger, submitted = self._ledger, 0
        for stage in STAGES:
            resources = self._resources(stage)
            packs = list(_chunks([job for job in pending if job.stage == stage], resources.pack))
            array_by_key = {key: array_of(task) for task in ledger.alive for key in ledger.tasks.get(task, ())}
            while packs:
                array = packs[: max(0, min(self._array_size, self._room))]
                if not array:
                    return submitted
                inputs = {
                    array_by_key[key] for pack in array for job in pack for key in job.needs if key in array_by_key
                }
                dependency = {"dependency": "afterany:" + ":".join(sorted(inputs))} if inputs else {}
                tasks = [Task(self._root, pack, self._plan.runtime, resources.cpus) for pack in array]
                try:
                    ids = self._submit(stage, resources, tasks, **dependency)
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

    def _submit(
        self, role: str, resources: Resources, tasks: Sequence[Callable[[], None]], **options: Any
    ) -> list[str]:
        # A new executor each time, because submitit's parameters accumulate.
        executor = submitit.SlurmExecutor(self._root / LOGS, max_num_timeout=self._settings.max_timeouts)
        parameters = self._parameters(role, resources, options)
        executor.update_parameters(**parameters)
        # The relay's own allocation must not leak into new jobs, and the environment must not override the sweep.
        unstated = {"account", "partition", "qos"} - {*parameters, *parameters["additional_parameters"]}
        wanted = {"SLURM_CONF", "SLURM_CONF_SERVER", *(f"SBATCH_{name.upper()}" for name in unstated)}
        kept = {name: value for name, value in os.environ.items() if name in wanted}
        try:
            with submitit.helpers.clean_env():
                os.environ.update(kept)
                return [job.job_id for job in executor.submit_array(list(tasks))]
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).split())
            raise (_NoRoom if _OVER_A_LIMIT.search(reason) else UserError)(f"SLURM refused a job: {reason}") from None

    def _parameters(self, role: str, resources: Resources, options: dict[str, Any]) -> dict[str, Any]:
        stated = {name.replace("_", "-"): value for name, value in resources.options.items() if value is not False}
        asks_for_gpus = any(name == "gres" or name.startswith("gpus") for name in stated)
        gpus = int(self._has_gpus and not asks_for_gpus) if resources.gpus is None else resources.gpus
        parameters = {
            "job_name": f"{JOB_NAME}-{role}",
            "partition": resources.partition,
            "account": resources.account,
            "gres": f"gpu:{gpus}" if gpus else None,
            "cpus_per_task": resources.cpus,
            "mem": resources.memory,
            "time": resources.time,
            "signal_delay_s": min(120, 10 * resources.time),
            "array_parallelism": self._settings.max_running,
            "stderr_to_stdout": True,
            # SLURM 22.05 does not pass this from sbatch on to srun.
            "srun_args": [f"--cpus-per-task={resources.cpus}"],
            "additional_parameters": {**stated, "requeue": True, **options},
        }
        return {name: value for name, value in parameters.items() if value is not None}


def _chunks(jobs: list[Job], size: int) -> Iterator[list[Job]]:
    return (jobs[start : start + size] for start in range(0, len(jobs), size))
