"""Small real datasets and sweeps for the tests."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oodbench.compute.machine import default_cache_dir
from oodbench.core import layout
from oodbench.datasets import DatasetRef, open_dataset
from oodbench.jobs import inspection, read_sweep, store
from oodbench.jobs.bookkeeping import enter
from oodbench.jobs.execution import execute
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.stages.base import Work

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the reference data is not beside the checkout")
needs_gpu = pytest.mark.skipif(not os.environ.get("OODBENCH_TEST_GPU"), reason="set OODBENCH_TEST_GPU=0 to use a GPU")

TINY = {
    "dataset_options": {"image_size": 16},
    "hparams": {"backbone": "cnn7", "pretrained": False, "freeze_bn": False, "batch_size": 4, "lr": 3e-3},
    "n_hparams": 1,
    "n_trials": 1,
    "steps": 7,
    "checkpoint_freq": 3,
}
FAULTY = {"algorithms": ["Faulty"], "plugins": [str(ROOT / "tests/jobs/faulty.py")]}
EXACT = {"exact": {"denoiser": {"kind": "exact"}, "groups": "pooled", "threshold": 1.0}}
TINY_DDPM = {"kind": "ddpm", "widths": [8, 16], "steps": 4, "batch_size": 4}


def write_images(root, domains=("a", "b", "c"), classes=("cat", "dog"), count=12, side=16, seed=0):
    """Noise, brighter in the channel of its class, with a tint for each domain."""
    random = np.random.default_rng(seed)
    for domain in domains:
        tint = random.integers(0, 40, 3)
        for label, name in enumerate(classes):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = random.integers(0, 160, (side, side, 3)) + tint
                pixels[:, :, label % 3] += random.integers(0, 50)
                Image.fromarray(pixels.astype(np.uint8)).save(root / domain / name / f"{number:03}.png")
    return root


def dataset(name, data_dir=None, **options):
    ref = DatasetRef(
        name=str(name), data_dir=data_dir and str(data_dir), cache_dir=str(default_cache_dir()), options=options
    )
    return open_dataset(ref)


def tiny_values(images, output, **overrides):
    hparams = TINY["hparams"] | overrides.pop("hparams", {})
    return {**TINY, "datasets": [str(images)], "output_dir": str(output), "hparams": hparams, **overrides}


def tiny_sweep(images, output, **overrides):
    return read_sweep(**tiny_values(images, output, **overrides))


def run_here(sweep):
    """The sweep's jobs in this process, which spares each test the workers' imports."""
    plan = enter_plan(sweep)
    for job in plan.jobs:
        execute(Work(job, sweep.folder, sweep.folder / job.key, plan.runtime))
    return plan


def enter_plan(sweep):
    """A launch that is stopped before its first job."""
    plan = plan_sweep(sweep)
    sweep.folder.mkdir(parents=True, exist_ok=True)
    store.reopen(sweep.folder, plan, enter(sweep.folder, plan, {})[0])
    return plan


def write_toml(path, values):
    def written(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {written(inner)}" for key, inner in value.items()) + "}"
        return json.dumps(value)

    path.write_text("".join(f"{key} = {written(value)}\n" for key, value in values.items()))
    return path


def command(name, *arguments):
    return [sys.executable, "-m", f"oodbench.{name}", *map(str, arguments)]


def run_command(name, *arguments, **options):
    return subprocess.run(
        command(name, *arguments), capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600, **options
    )


def records(folder):
    """Each run's records, without what a clock or the data's identity decides."""
    found = {}
    for path in Path(folder).glob(f"*/{layout.RESULTS}"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        args = lines[0]["args"]
        key = (args["algorithm"], tuple(args["test_envs"]), args["hparams_seed"], args["trial_seed"])
        found[key] = [
            {k: v for k, v in line.items() if k not in ("step_time", "run_id", "protocol", "row")} for line in lines
        ]
    return found


def summary(folder):
    """The status on one line."""
    return " ".join(inspection.status(folder).split())


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob(pattern)}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value
