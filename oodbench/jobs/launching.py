"""Launching a sweep: plan it, record what is expected, and hand what is missing to a launcher."""

import logging
import shlex
from collections import Counter

from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.jobs import store
from oodbench.jobs.graph import Plan
from oodbench.jobs.inspection import describe_states
from oodbench.jobs.launchers.local import run_locally, worker_environments
from oodbench.jobs.launchers.slurm_queue import Ledger, site_settings
from oodbench.jobs.planning.sweep_plan import plan_sweep
from oodbench.jobs.sweep_file import Sweep
from oodbench.results.expected import Entry, Expected, slot_of

log = logging.getLogger(__name__)


def launch(sweep: Sweep) -> bool:
    """Do whatever part of the sweep is not done. True if no job failed; on SLURM, once it is submitted."""
    root, on_slurm = sweep.folder, sweep.command_launcher == "slurm"
    plan = plan_sweep(sweep)
    if sweep.command_launcher == "dummy":
        print("\n".join(f"{job.stage} {job.label}" for job in plan.jobs if not store.finished_state(root / job.key)))
        return True
    if on_slurm:
        site_settings()  # Fails before the folder is touched if SLURM cannot be reached.
    environments = [] if on_slurm else worker_environments(sweep, plan)

    with store.sole_launcher(root):
        ledger = Ledger(root)
        if ledger.alive and not on_slurm:
            raise UserError(f"the sweep in {root} has jobs on SLURM; wait for them, or run 'cancel'")
        expected = expected_of(sweep, plan)
        expected.save(root)
        plan.save(root)
        found = store.states(root, plan, ledger.scheduled())
        store.reopen(root, found)
        if ledger.tasks or ledger.relay:
            superseded = set(expected.superseded)
            # The relay has no jobs of its own, and a new one takes its place.
            ledger.cancel([task for task in ledger.alive if superseded.issuperset(ledger.tasks.get(task, ()))])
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
    return on_slurm or all(state in ("done", "diverged") for state in found.values())


def expected_of(sweep: Sweep, plan: Plan) -> Expected:
    expected = Expected(
        selection=[*sweep.rules] if sweep.selection else None,
        rule_settings=sweep.rule_settings,
    )
    for job in plan.jobs:
        if job.stage not in ("train", "dsi"):
            continue
        spec = job.spec
        slot = slot_of(spec)
        expected.protocols[slot.protocol] = spec["protocol"]
        entry = Entry(slot, split=sweep.split, search=spec["search"])
        if job.stage == "train":
            entry = entry._replace(hparams_seed=spec["hparams_seed"], auxiliary=spec["auxiliary"])
        else:
            entry = entry._replace(variant=spec["name"], target=spec["target"], rules=tuple(spec["rules"]))
        expected.entries[job.key] = entry
    if replaced := expected.inherit(Expected.load(sweep.folder), sweep.folder):
        log.warning("%s", _describe_replaced(replaced))
    return expected


def _describe_replaced(entries: list[Entry]) -> str:
    runs = Counter(entry.slot.algorithm for entry in entries if entry.variant is None)
    results = Counter(entry.variant for entry in entries if entry.variant is not None)
    parts = [f"{counted(count, 'finished run')} of {name}" for name, count in sorted(runs.items())]
    parts += [f"{counted(count, 'DSI result')} of {name}" for name, count in sorted(results.items())]
    return (
        f"This launch has other settings or code, so the tables lose {', '.join(parts)}."
        " Nothing is deleted: launching the old settings and code again restores them."
    )
