"""Whatever happened in a folder, each cell shows what a fresh folder gives for that cell's recipe."""

import random
import shutil
from functools import cache

import pytest

from oodbench.core import layout
from oodbench.jobs import read_sweep
from oodbench.jobs.execution import execute
from oodbench.jobs.stages.base import Work
from oodbench.reports import Report
from tests.helpers import ROOT, enter_plan, run_here

FIXTURE = ROOT / "tests/data/format1"
BOOKKEEPING = ["sweep/launches.json", "sweep/plan.json", "*/row-*", "*/*/posthoc-*", "**/job.json", "**/done"]
CHANGES = {
    "lr": [0.01, 0.003],
    "weights": [0, 1],
    "threshold": [1.0, 0.6],
    "r0": [0.0, 50.0],
    "algorithm": ["ERM", "SD"],
    "draws": [(0, 1), (0, 2), (1, 2)],
    "trials": [1, 2],
    "targets": [["c"], ["a"]],
    "keep": ["selectable", "all"],
}


def sweep_of(state, output):
    """Its backbone's folder is always `backbone`, and holds whichever weights the state names."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(FIXTURE / "backbone", "backbone", dirs_exist_ok=True)
    (path,) = (FIXTURE / "backbone").glob("*.safetensors")
    save_file({name: w * (1 + state["weights"]) for name, w in load_file(path).items()}, f"backbone/{path.name}")
    return read_sweep(
        datasets=[str(FIXTURE / "pictures")],
        dataset_options={"image_size": 8},
        output_dir=str(output),
        algorithms=[state["algorithm"]],
        hparams={"backbone": "local-dir:backbone", "lr": state["lr"], "data_augmentation": False},
        search={"batch_size": {"choice": [4, 6]}},
        n_hparams_from=state["draws"][0],
        n_hparams=state["draws"][1],
        n_trials=state["trials"],
        test_envs=list(state["targets"]),
        holdout_fraction=0.5,
        steps=5,
        checkpoint_freq=4,
        keep_checkpoints=state["keep"],
        selection=["variation"],
        variation={"delta": 0.0, "r0": state["r0"]},
        dsi={
            "near": {
                "denoiser": {"kind": "exact"},
                "groups": "pooled",
                "start_times": [0.2],
                "sampler": {"steps": 1},
                "threshold": state["threshold"],
            }
        },
    )


def figures(group, variant):
    """What no two different trainings or settings share."""
    pick = group.pick("variation")
    found = variant and group.applied("variation", variant)
    return pick.run.id, pick.checkpoint.step, pick.checkpoint.values["loss"], found and found[1].as_json()


@pytest.mark.parametrize("seed", range(4))
def test_every_cell_equals_a_fresh_folder_s(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, out, states = random.Random(seed), tmp_path / "out", {}
    state = {name: values[0] for name, values in CHANGES.items()}

    @cache
    def fresh(items):
        folder = tmp_path / f"fresh{fresh.cache_info().misses}"
        run_here(sweep_of(dict(items), folder))
        return {group.place: group for group in Report(folder).collection.groups}

    checked = 0
    for event in ["launch", *chance.choices(["launch", "interrupt", "lose"], [3, 1, 2], k=7), "launch"]:
        if event == "lose":
            if files := sorted(out.glob(chance.choice(BOOKKEEPING))):
                chance.choice(files).unlink()
        else:
            state |= {name: chance.choice(CHANGES[name]) for name in chance.sample(sorted(CHANGES), 2)}
            plan = enter_plan(sweep_of(state, out))
            for row in (row for job in plan.jobs for name, row in job.rows.items()):
                states[row["recipe"] if isinstance(row["recipe"], str) else None] = state["threshold"]
            states |= {job.id: dict(state) for job in plan.jobs if job.stage == "train"}
            for job in plan.jobs[: chance.randrange(len(plan.jobs)) if event == "interrupt" else None]:
                execute(Work(job, out, out / job.key, plan.runtime))

        collection = Report(out, every_recipe=True).collection
        for group in (group for group in collection.groups if group.runs):
            made_by = [states[run.id] for run in group.runs]
            assert len({(own["lr"], own["weights"], own["algorithm"]) for own in made_by}) == 1
            draws = [run.slot.hparams_seed for run in group.runs]
            recipe = made_by[0] | {"draws": (min(draws), max(draws) + 1), "r0": group.rule_settings.r0, "keep": "all"}
            recipe |= {"trials": group.place.trial_seed + 1, "targets": (group.protocol.domains[group.target],)}
            for label, row in [(None, None), *collection.posthoc_rows.get(group.row.table, {}).items()]:
                if row is None or group.applied("variation", label):
                    own = recipe | {"threshold": states[row.recipe] if row else state["threshold"]}
                    expected = fresh(tuple(own.items()))[group.place]
                    assert figures(group, label) == figures(expected, label and "near")
                    checked += 1
        if event == "launch":
            # What was just launched is whole, and is the recipe that its label shows.
            launched = {job.id for job in plan.jobs if job.stage == "train"}
            groups = [g for g in Report(out).collection.groups if launched & {run.id for run in g.runs}]
            assert {run.id for group in groups for run in group.runs} >= launched
            assert all(g.applied("variation", "near") and g.rule_settings.r0 == state["r0"] for g in groups)
            assert (out / layout.LAUNCHES).exists()
    assert checked > 10
