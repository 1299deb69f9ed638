"""Running one job. The local pool, SLURM and the train command all come through here."""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import write_json
from oodbench.core.plugins import load_plugins
from oodbench.datasets.trial import TrialData
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Runtime
from oodbench.jobs.stages import load_data, run_stage


def execute(job: Job, root: Path, folder: Path, runtime: Runtime, data: TrialData | None = None) -> None:
    """Do the job unless it is done. Whoever holds its lock is waited for. `data` spares listing it again."""
    folder.mkdir(parents=True, exist_ok=True)
    with store.job_lock(folder):
        if store.finished_state(folder):
            return
        for marker in (layout.DONE, layout.FAILED):
            (folder / marker).unlink(missing_ok=True)
        # SLURM starts a job whatever became of the ones before it.
        inputs = {key: store.finished_state(root / key) for key in job.needs}
        unfinished = [key for key, state in inputs.items() if state is None]
        if not job.can_run_without(len(unfinished)):
            raise UserError(f"its input {unfinished[0]} is not finished")
        description = {"stage": job.stage, "id": job.id, "label": job.label, "needs": job.needs, "spec": job.spec}
        write_json(folder / layout.JOB, {"format_version": layout.FORMAT_VERSION, **description})
        load_plugins(runtime.plugins)
        run_stage(job, root, folder, runtime, lambda: data or load_data(job))
        store.mark_done(folder, partial=bool(unfinished) or "partial" in inputs.values())
        (folder / layout.SNAPSHOT).unlink(missing_ok=True)


def execute_logged(job: Job, root: Path, runtime: Runtime) -> str | None:
    """With output in the job's log. Returns the error as one line if the job failed."""
    folder = root / job.key
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _output_to(folder / layout.LOG):
            try:
                execute(job, root, folder, runtime)
            except Exception:
                traceback.print_exc()
                raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        message = lines[0] if isinstance(error, UserError) else f"{type(error).__name__}: {lines[0]}"
        store.mark_failed(folder, message)
        return message
    finally:
        gc.collect()  # Frees the job's networks before this process takes another.
    return None


@contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Redirects the descriptors themselves, so that native libraries' messages land there too."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with path.open("ab") as log:
            for descriptor in saved:
                os.dup2(log.fileno(), descriptor)
        yield
        sys.stdout.flush()
    finally:
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
