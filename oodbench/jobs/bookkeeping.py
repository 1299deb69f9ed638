"""Entering a plan into its folder, before any of its jobs starts."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from oodbench.core import layout
from oodbench.core.scratch import remove_abandoned
from oodbench.core.wording import counted
from oodbench.jobs import store
from oodbench.jobs.graph import Plan
from oodbench.jobs.stages import STAGES
from oodbench.results.launches import Launches, as_slot
from oodbench.results.markers import read_marker
from oodbench.results.recipes import PosthocRow, Row
from oodbench.results.records import Slot

log = logging.getLogger(__name__)


def enter(root: Path, plan: Plan, scheduled: Mapping[str, store.State]) -> tuple[dict[str, store.State], set[str]]:
    """Returns each job's state, with all that must be redone pending, and the keys of the runs that it replaces."""
    launches = Launches.load(root)
    replaced = _add_launch(launches, root, plan, {key for key, state in scheduled.items() if state in store.LIVE})
    present = store.job_folders(root, plan)
    for job in plan.jobs:
        # A job that starts later labels its own folder, but one queued by an earlier launch knows only its old rows.
        if job.key in present or job.key in scheduled:
            store.add_files(root / job.key, job.rows)
        if job.key in present and job.request and (marker := read_marker(root / job.key)):
            stage = STAGES[job.stage]
            if marker.request != job.request and not stage.serves(stage.Spec.parse(job.spec), root / job.key):
                if marker.state != "pruned":
                    log.info("Doing %s %s again, for files that it did not keep", job.stage, job.label)
                store.unmark(root / job.key)
    for key, files in plan.adopted.items():
        store.add_files(root / key, files)
    for shared in (layout.TRANSFER_CACHE, "transfer", layout.SWEEP):
        remove_abandoned(root / shared)
    launches.save(root)
    plan.save(root)
    return store.states(root, plan, scheduled), replaced


def _add_launch(launches: Launches, root: Path, plan: Plan, live: set[str]) -> set[str]:
    files = {
        name: row for own in [*plan.adopted.values(), *(job.rows for job in plan.jobs)] for name, row in own.items()
    }
    rows = {name: Row.model_validate(row) for name, row in files.items() if name.startswith(f"{Row.prefix}-")}
    runs: dict[str, dict[str, Slot]] = {row.key: {} for row in rows.values()}
    for job in (job for job in plan.jobs if job.stage == "train"):
        for name in job.rows.keys() & rows.keys():
            runs[rows[name].key][job.key] = as_slot(*(job.spec[field] for field in Slot._fields))
    replaced = _replaced_runs(launches, list(rows.values()))
    replaced = {key: label for key, label in replaced.items() if not any(key in own for own in runs.values())}
    _announce(Counter(label for key, label in replaced.items() if read_marker(root / key)))

    for row in rows.values():
        launches.rows.pop(row.key, None)
        launches.rows[row.key] = row
        # What a narrower launch leaves out is given up, unless it is done or on its way.
        left_out = {key: slot for key, slot in launches.runs.get(row.key, {}).items() if key not in runs[row.key]}
        waiting = {key: slot for key, slot in left_out.items() if key in live or read_marker(root / key)}
        launches.runs[row.key] = waiting | runs[row.key]
    for row_values in (row for name, row in files.items() if name.startswith(f"{PosthocRow.prefix}-")):
        posthoc = PosthocRow.model_validate(row_values)
        if _shown(launches.posthoc_rows).get((posthoc.table, posthoc.label), posthoc).key != posthoc.key:
            log.warning("%s has other settings now, so the tables leave out its earlier results.", posthoc.label)
        launches.posthoc_rows.pop(posthoc.key, None)
        launches.posthoc_rows[posthoc.key] = posthoc
    launches.last, launches.plugins = list(runs), plan.runtime.plugins
    return set(replaced)


def _shown(rows: Mapping[str, Row] | Mapping[str, PosthocRow]) -> dict[tuple[object, str], Row | PosthocRow]:
    return {(row.table, row.label): row for row in rows.values()}


def _replaced_runs(launches: Launches, rows: list[Row]) -> dict[str, str]:
    """The label of each expected run that no table will show once these rows are launched, by its key."""
    before, after = _shown(launches.rows), _shown(launches.rows) | _shown({row.key: row for row in rows})
    recipes = {row.recipe.key for row in after.values() if isinstance(row, Row)}
    kept = {key for row in after.values() for key in launches.runs.get(row.key, ())}
    hidden = [row for row in before.values() if isinstance(row, Row) and row.recipe.key not in recipes]
    return {key: row.label for row in hidden for key in launches.runs.get(row.key, ()) if key not in kept}


def _announce(finished: Counter[str]) -> None:
    if finished:
        lost = ", ".join(f"{counted(count, 'finished run')} of {label}" for label, count in sorted(finished.items()))
        log.warning(
            "This launch has other settings or code, so the tables lose %s. Nothing is deleted:"
            " launching the old settings again restores them, and collect_results --all shows both.",
            lost,
        )
