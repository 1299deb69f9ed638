"""What runs inside a SLURM allocation."""

import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit.helpers import Checkpointable

from oodbench.compute import interruption, machine
from oodbench.core import progress
from oodbench.core.memory import spare_lasting_objects
from oodbench.jobs.execution import execute_logged
from oodbench.jobs.graph import Job, Runtime


@dataclass
class Task(Checkpointable):
    """Progress lives on disk, so a requeue submits this same description again."""

    root: Path
    jobs: Sequence[Job]
    runtime: Runtime
    cores: int
    has_gpu: bool = False

    def __call__(self) -> None:
        os.environ.update(machine.environment_for(self.cores) | {machine.GPU_GIVEN: str(int(self.has_gpu))})
        progress.set_up_output()
        spare_lasting_objects()
        # Submitit's handler would requeue from the middle of a step. It is called after the snapshot.
        requeue: Any = signal.getsignal(signal.SIGUSR2)
        warned = False

        def on_warning(*_: Any) -> None:
            nonlocal warned
            warned = True
            interruption.request()

        signal.signal(signal.SIGUSR2, on_warning)
        interruption.stop_on(signal.SIGTERM)
        failures = 0
        try:
            for job in self.jobs:
                interruption.check()
                error = execute_logged(job, self.root, self.runtime)
                print(f"{job.stage} {job.label}: {error or 'done'}")
                failures += bool(error)
        except interruption.Interrupted:
            # After a bare SIGTERM, SLURM itself requeues or ends the job. Exiting first could pass for an ending.
            while not warned:
                signal.pause()
            requeue(signal.SIGUSR2, None)
        if failures:
            sys.exit(1)
