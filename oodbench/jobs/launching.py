"""Launching a sweep: plan it, record what is expected, and hand what is missing to a launcher."""

import logging
import os
import shlex
from dataclasses import replace

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.scratch import remove_scratch
from oodbench.jobs import store
from oodbench.jobs.bookkeeping import enter
from oodbench.jobs.graph import Job, Plan
from oodbench.jobs.inspection import describe_states
from oodbench.jobs.launchers.local import run_locally, worker_environments
from oodbench.jobs.launchers.slurm_queue import Ledger, site_settings
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.resources import SlurmSettings
from oodbench.jobs.sweep_file import Sweep

log = logging.getLogger(__name__)


def launch(sweep: Sweep) -> bool:
    """Do whatever part of the sweep is not done. True if no job failed; on SLURM, once it is submitted."""
    root, on_slurm = sweep.folder, sweep.command_launcher == "slurm"
    plan = plan_sweep(sweep)
    if sweep.command_launcher == "dummy":
        print("\n".join(f"{job.stage} {job.label}" for job in plan.jobs if not store.finished_state(root / job.key)))
        return True
    cluster = None
    if on_slurm:
        plan = replace(plan, slurm=sweep.slurm.with_defaults_from(os.environ))
        cluster = SlurmSettings.parse(plan.slurm).cluster
        site_settings(cluster)  # Fails before the folder is touched if SLURM cannot be reached.
    environments = [] if on_slurm else worker_environments(sweep, plan)

    with store.sole_launcher(root):
        ledger = Ledger(root)
        if ledger.alive and (not on_slurm or cluster != ledger.cluster):
            raise UserError(f"the sweep in {root} has jobs on SLURM; wait for them, or run 'cancel'")
        ledger.cluster = cluster
        earlier = Plan.load(root).jobs if ledger.alive and (root / layout.PLAN).exists() else []
        found, replaced = enter(root, plan, ledger.scheduled())
        store.reopen(root, plan, found)
        store.tidy(root, plan, found)
        if not ledger.alive and "running" not in found.values():
            remove_scratch(root / layout.TRANSFER_CACHE)
        if ledger.tasks or ledger.relay:
            obsolete = _with_dependents(replaced, earlier) - found.keys()
            # The relay has no jobs of its own, and a new one takes its place.
            ledger.cancel([task for task in ledger.alive if obsolete.issuperset(ledger.tasks.get(task, ()))])
            ledger.forget(found)
            ledger.save()
        found |= {key: "pending" for key, state in found.items() if state == "partial"}
        log.info("%d of %d jobs to do in %s", sum(s not in store.FINISHED for s in found.values()), len(found), root)
        if on_slurm:
            from oodbench.jobs.launchers.slurm import submit

            if left := submit(root, plan, ledger):
                log.info("%d jobs are over the submit limit. A relay job submits them as room opens.", left)
        else:
            run_locally(root, plan, found, environments)
        found = store.states(root, plan, ledger.scheduled())
    log.info("%s", describe_states(root, plan, found, ledger))
    log.info("For the tables: python -m oodbench.collect_results --input_dir %s", shlex.quote(str(root)))
    return on_slurm or all(state in ("done", "diverged", "pruned") for state in found.values())


def _with_dependents(keys: set[str], jobs: list[Job]) -> set[str]:
    doomed = set(keys)
    for job in jobs:
        if doomed.intersection(job.needs):
            doomed.add(job.key)
    return doomed
