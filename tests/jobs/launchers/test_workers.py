"""How many workers there are, what they are given, and what is left of one job when the next starts."""

import ctypes
import gc
import json
import os
import platform
import re
from unittest import mock

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from oodbench.compute import machine
from oodbench.jobs import launch
from oodbench.jobs.launchers.local import worker_environments
from oodbench.jobs.planner import plan_sweep
from tests.helpers import records, run_here, summary, tiny_sweep

TELLTALE = """
import gc, os, weakref
from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.erm import ERM
from oodbench.hparams import Hparam

seen = weakref.WeakSet()

@ALGORITHMS.register
class Telltale(ERM):
    space = {"turn": Hparam(0)}

    def objective(self, batch):
        gc.disable()
        seen.add(self)
        print(f"turn {self.hparams['turn']} pid {os.getpid()} models {len(seen)}", flush=True)
        if self.hparams["turn"] == 3:
            raise RuntimeError("the plug-in gave up")
        cycle = [self]
        cycle.append(cycle)  # Only the garbage collector frees this.
        return super().objective(batch)
"""


def environments(images, tmp_path, **values):
    sweep = tiny_sweep(images, tmp_path, n_hparams=4, **values)
    return worker_environments(sweep, plan_sweep(sweep))


@pytest.mark.parametrize(
    ("side", "tuning", "gigabytes", "count"),
    [(224, "full", 16, 2), (224, "full", 4, 1), (16, "full", 6, 3), (224, "head", 16, 8)],
)
def test_there_is_a_worker_per_core_as_memory_allows(side, tuning, gigabytes, count, images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OODBENCH_CORES", "8")
    monkeypatch.setattr(machine, "memory_bytes", lambda: gigabytes * 2**30)
    assert (
        len(environments(images, tmp_path, dataset_options={"image_size": side}, hparams={"tuning": tuning})) == count
    )


def test_a_mac_gets_one_worker_that_may_use_its_gpu(images, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(machine, "visible_gpus", list)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (environment,) = environments(images, tmp_path)
    assert "CUDA_VISIBLE_DEVICES" not in environment


def test_a_worker_frees_each_model_and_is_replaced_after_its_job_raised(images, tmp_path):
    (plugin := tmp_path / "telltale.py").write_text(TELLTALE)
    values = {"algorithms": ["Telltale"], "plugins": [str(plugin)], "grid": {"turn": [0, 1, 2, 3, 4]}}
    assert not launch(tiny_sweep(images, tmp_path / "out", **values, test_envs=[0], steps=1, workers=1))
    logs = "".join(path.read_text() for path in tmp_path.glob("out/*/log.txt"))
    _, pids, models = zip(*sorted(set(re.findall(r"turn (\d) pid (\d+) models (\d+)", logs))), strict=True)
    assert [pid == pids[0] for pid in pids] == [True, True, True, True, False]
    assert set(models) == {"1"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working GPU")
def test_a_local_job_that_cannot_use_its_gpu_fails(images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    monkeypatch.setattr(machine, "may_use_apple_gpu", lambda: False)
    assert not launch(tiny_sweep(images, tmp_path, test_envs=[0]))
    assert "a GPU was given" in summary(tmp_path)
    assert not records(tmp_path)


def test_what_planning_fetched_is_all_that_an_offline_job_needs(images, tmp_path, monkeypatch):
    def download(repository, name, revision=None):
        """Fills the cache as the hub's client does."""
        folder = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        for part in ("refs", "snapshots/" + "0" * 40):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "refs/main").write_text("0" * 40)
        path, model = folder / "snapshots" / ("0" * 40) / name, timm.create_model("test_resnet")
        if name == "config.json":
            path.write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}))
        else:
            save_file(model.state_dict(), path)
        return path

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Only the workers start late enough to read it.
    backbones = ["test_resnet.r160_in1k", "hf-hub:someone/tiny"]
    rows = {f"row{n}": {"algorithm": "ERM", "hparams": {"backbone": name}} for n, name in enumerate(backbones)}
    values = {"hparams": {"pretrained": True}, "dataset_options": {"image_size": 32}}
    assert launch(tiny_sweep(images, tmp_path / "out", rows=rows, **values, test_envs=[0], steps=1, workers=1))
    assert "train 2 done" in summary(tmp_path / "out")
    assert len(list(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))) == 2


def test_work_in_the_callers_process_leaves_its_settings_alone(images, tmp_path, monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.deterministic, cudnn.benchmark, torch.get_num_threads(), gc.get_freeze_count()

    libc, load = mock.Mock(), ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name, *rest, **more: load(name, *rest, **more) if name else libc)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    before, variables = settings(), dict(os.environ)
    sweep = tiny_sweep(images, tmp_path, test_envs=[0], steps=1)
    run_here(sweep)
    assert launch(sweep)
    assert settings() == before
    assert variables.items() <= os.environ.items()
    assert not libc.mallopt.called
