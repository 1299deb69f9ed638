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
from oodbench.core.files import remove_scratch, write_json
from oodbench.core.plugins import load_plugins
from oodbench.jobs import store
from oodbench.jobs.graph import Job, Runtime
from oodbench.jobs.stages import STAGES
from oodbench.jobs.stages.base import Work
from oodbench.results.markers import mark_done, read_marker


def execute(work: Work) -> None:
    """Do the job unless it is done. Whoever holds its lock is waited for."""
    job, root, folder, stage = work.job, work.root, work.folder, STAGES[work.job.stage]
    folder.mkdir(parents=True, exist_ok=True)
    with store.job_lock(folder):
        store.add_files(folder, job.rows)
        # SLURM starts a job whatever became of the ones before it.
        inputs = {key: marker for key in job.needs if (marker := read_marker(root / key))}
        if (own := read_marker(folder)) and store.is_current(job, own, inputs):
            return
        store.unmark(folder)
        if folder != root:  # The train command's folder is the user's own, and may hold anything.
            remove_scratch(folder)
        unfinished = [key for key in job.needs if key not in inputs]
        if not job.can_run_without(len(unfinished)):
            raise UserError(f"its input {unfinished[0]} is not finished")
        description = {"stage": job.stage, "id": job.id, "label": job.label, "needs": job.needs, "spec": job.spec}
        write_json(folder / layout.JOB, {"format_version": layout.FORMAT_VERSION, **description})
        load_plugins(work.runtime.plugins)
        stage.run(stage.Spec.parse(job.spec), work)
        mark_done(
            folder,
            stage.records,
            {key: marker.stamp for key, marker in inputs.items()},
            partial=bool(unfinished) or any(marker.state == "partial" for marker in inputs.values()),
            stamped=not stage.fills_a_cache,
            request=job.request,
        )
        if not (folder / layout.PRUNED).exists():  # A launch without pruning goes on from there.
            (folder / layout.SNAPSHOT).unlink(missing_ok=True)


def execute_logged(job: Job, root: Path, runtime: Runtime) -> str | None:
    """In a process that oodbench owns, with output in the job's log. Returns a failure as one line."""
    folder, modules = root / job.key, len(sys.modules)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _output_to(folder / layout.LOG):
            try:
                if STAGES[job.stage].uses_gpu:
                    from oodbench.compute.hardware import choose_hardware, tune_process

                    tune_process()
                    choose_hardware()  # Refuses a GPU that does not work before any data is read.
                execute(Work(job, root, folder, runtime))
            except Exception:
                traceback.print_exc()
                raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        message = lines[0] if isinstance(error, UserError) else f"{type(error).__name__}: {lines[0]}"
        store.mark_failed(folder, message)
        return message
    finally:
        _free_memory(imported=len(sys.modules) > modules)
    return None


def _free_memory(imported: bool) -> None:
    """Free a job's networks before this process takes another.

    Searching all of the libraries' objects would take longer than a small job, so they are set aside once imported.
    """
    if imported:
        gc.unfreeze()
    gc.collect()
    if imported:
        gc.freeze()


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
