"""The local launcher with real worker processes, through what goes wrong on real machines."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.jobs import launch, read_sweep
from oodbench.jobs.execution import execute_logged
from oodbench.jobs.launchers.local import worker_environments
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.helpers import (
    EXACT,
    FAULTY,
    TINY_DDPM,
    command,
    records,
    run_command,
    run_here,
    stamps,
    summary,
    tiny_sweep,
    tiny_values,
    wait_for,
    write_images,
    write_toml,
)


def start(file):
    return subprocess.Popen(
        command("sweep", "launch", file),
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        # Tests that a shell started in the background would pass on that SIGINT is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


def test_failures_cost_only_what_depends_on_them_and_a_relaunch_retries_just_those(images, tmp_path, faults):
    for fault in ("raises", "memory", "nan"):
        (faults / fault).touch()
    out = tmp_path / "out"
    values = tiny_values(images, out, **FAULTY, test_envs=[0], workers=1, dsi=EXACT, snapshot_seconds=0)
    values["algorithms"] = ["Faulty", "Faulty+SWAD"]
    values["per_algorithm"] = {
        "Faulty": {"grid": {"fault": ["none", "raises", "memory", "nan"]}},
        "Faulty+SWAD": {"hparams": {"fault": "raises"}},
    }
    file = write_toml(tmp_path / "sweep.toml", values)

    assert run_command("sweep", "launch", file).returncode == 1
    status = run_command("sweep", "status", file).stdout
    assert "train 1 diverged, 1 done, 3 failed select 1 blocked, 1 partial transfer 1 blocked, 1 partial" in summary(
        out
    )
    for expected in (
        "RuntimeError: the plug-in gave up",
        "for want of memory",
        "its loss is not finite",
        f"log: {out}",
    ):
        assert expected in status
    notes = {
        (cell["algorithm"], cell["dsi"]): (cell["n"], cell["notes"]) for cell in Report(out, ["validation"]).cells()
    }
    assert notes["Faulty", "exact"][0] == 1
    assert notes["Faulty", "exact"][1].startswith(notes["Faulty", ""][1])
    assert re.fullmatch(
        r"unfinished or failed: draw \d+, \d+ \(trial 0\); diverged: draw \d+ \(trial 0\)", notes["Faulty", ""][1]
    )
    assert notes["Faulty+SWAD", ""] == (0, "unfinished or failed: draw 0 (trial 0)")

    finished = {
        path: stamp for path, stamp in stamps(out, "*/results.jsonl").items() if path.with_name("done").exists()
    }
    shutil.rmtree(faults)
    assert run_command("sweep", "launch", file).returncode == 0
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert "train 1 diverged, 4 done select 2 done transfer 2 done dsi 2 done" in summary(out)
    assert sum("Resuming at step 4" in path.read_text() for path in out.glob("*/log.txt")) == 3
    assert sorted(map(len, records(out).values())) == [1, 2, 3, 3, 3]
    assert "0 of 13 jobs to do" in run_command("sweep", "launch", file).stderr


def test_sigkill_at_arbitrary_moments_changes_no_record(images, tmp_path):
    ddpm = {"denoiser": TINY_DDPM | {"steps": 25}, "groups": "pooled", "choose": {"threshold": [0.6, 1.0]}}
    values = {
        "algorithms": ["GroupDRO", "DANN"],
        "test_envs": [0],
        "steps": 31,
        "checkpoint_freq": 10,
        "dsi": {"ddpm": ddpm},
    }
    values["dataset_options"] = {"image_size": 24}  # Large enough for bf16.
    run_here(tiny_sweep(images, tmp_path / "calm", **values))
    out = tmp_path / "killed"
    file = write_toml(tmp_path / "sweep.toml", tiny_values(images, out, **values, workers=1, snapshot_seconds=0.02))

    moments = random.Random(0)
    for sign in (
        "diffusion/*/snapshot.safetensors",
        "[0-9a-f]*/snapshot.safetensors",
        "transfer_cache/*/*.safetensors",
    ):
        launcher = start(file)
        wait_for(lambda sign=sign, launcher=launcher: any(out.glob(sign)) or launcher.poll() is not None)
        time.sleep(moments.uniform(0, 0.05))
        workers = psutil.Process(launcher.pid).children()
        launcher.kill()
        launcher.communicate()
        wait_for(lambda workers=workers: not alive(workers))
    assert run_command("sweep", "launch", file).returncode == 0
    assert "Resuming" in "".join(path.read_text() for path in out.glob("**/log.txt"))
    assert records(out) == records(tmp_path / "calm")
    assert Report(out).render("json") == Report(tmp_path / "calm").render("json")


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_stopping_saves_progress_and_a_second_launcher_is_refused(how, images, tmp_path, faults):
    (faults / "slow").touch()
    out = tmp_path / "out"
    file = write_toml(
        tmp_path / "sweep.toml",
        tiny_values(images, out, **FAULTY, hparams={"fault": "slow"}, steps=900, checkpoint_freq=900, workers=1),
    )
    launcher = start(file)
    wait_for((faults / "reached").exists)
    assert "train 2 pending, 1 running" in summary(out)
    for action in ("launch", "delete_incomplete"):
        assert "another launcher is working" in run_command("sweep", action, file).stderr

    workers = psutil.Process(launcher.pid).children(recursive=True)
    if how == "cancel":
        assert "Stopped the launcher" in run_command("sweep", "cancel", "--output_dir", out).stdout
    else:
        launcher.send_signal(signal.SIGINT)
    assert "Traceback" not in launcher.communicate()[1]
    assert launcher.returncode == 130
    assert len(workers) == 1
    assert not alive(workers)
    assert len(list(out.glob("*/snapshot.safetensors"))) == 1
    assert "train 3 pending" in summary(out)

    (out / "notes").mkdir()
    assert "--skip_confirmation" in run_command("sweep", "delete_incomplete", file).stderr
    assert "Deleted 1 unfinished" in run_command("sweep", "delete_incomplete", file, "--skip_confirmation").stdout
    assert sorted(path.name for path in out.iterdir()) == ["notes", "prepare", "sweep"]


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "tmpfs", folder], capture_output=True).returncode
    ):
        pytest.skip("mounting a small disk needs root on Linux")
    yield folder
    subprocess.run(["umount", folder], check=True)


def test_a_full_disk_is_reported_and_loses_nothing(images, tmp_path, small_disk):
    file = write_toml(tmp_path / "sweep.toml", tiny_values(images, small_disk, n_trials=2, workers=1))
    result = run_command("sweep", "launch", file)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr
    finished = stamps(small_disk, "*/done")
    assert 0 < len(finished) < 6
    subprocess.run(["mount", "-o", "remount,size=100m", small_disk], check=True)
    run_here(read_sweep(file))
    run_here(tiny_sweep(images, tmp_path / "roomy", n_trials=2))
    assert stamps(small_disk, "*/done").items() >= finished.items()
    assert records(small_disk) == records(tmp_path / "roomy")


def test_half_written_files_are_left_out_and_redone(images, tmp_path):
    sweep = tiny_sweep(images, tmp_path, dsi=EXACT)
    plan = run_here(sweep)
    expected, table = records(tmp_path), Report(tmp_path).render("json")
    first, second, third = (tmp_path / job.key for job in plan.jobs if job.stage == "train")
    os.truncate(first / layout.RESULTS, (first / layout.RESULTS).stat().st_size - 50)
    (second / layout.DONE).unlink()
    (second / layout.SNAPSHOT).write_bytes(b"\x40\0\0\0\0\0\0\0{")
    assert [cell["n"] for cell in Report(tmp_path, ["validation"]).cells()] == [0, 0, 1] * 2
    assert "train 1 done, 2 pending" in summary(tmp_path)
    run_here(sweep)
    assert (records(tmp_path), Report(tmp_path).render("json")) == (expected, table)

    for path in third.glob("step*"):
        os.truncate(path, 1000)
    shutil.rmtree(tmp_path / "transfer")
    errors = [execute_logged(job, tmp_path, plan.runtime) for job in plan.jobs if job.stage == "transfer"]
    assert errors[:2] == [None, None]
    assert "is damaged" in errors[2]


def test_moved_data_and_a_moved_output_folder_need_no_work(tmp_path):
    run_here(tiny_sweep(write_images(tmp_path / "here/toy"), tmp_path / "old", dsi=EXACT))
    table = Report(tmp_path / "old").render()
    (tmp_path / "here").rename(tmp_path / "there")
    (tmp_path / "old").rename(tmp_path / "new")
    assert Report(tmp_path / "new").render() == table
    before = stamps(tmp_path / "new", "**/done")
    assert launch(tiny_sweep(tmp_path / "there/toy", tmp_path / "new", dsi=EXACT))
    assert stamps(tmp_path / "new", "**/done") == before
    assert not any(
        str(tmp_path) in path.read_text()
        for pattern in ("**/*.json", "**/*.jsonl")
        for path in (tmp_path / "new").glob(pattern)
        if "plan" not in path.name and "launcher" not in path.name
    )


def test_data_changed_under_the_same_path_is_never_mixed_in(tmp_path):
    root, out = write_images(tmp_path / "toy"), tmp_path / "out"
    run_here(tiny_sweep(root, out, test_envs=[0]))
    queued = plan_sweep(tiny_sweep(root, out, test_envs=[1]))
    (root / "a/cat/000.png").rename(root / "a/dog/new.png")
    assert "changed after the sweep was launched" in execute_logged(queued.jobs[-1], out, queued.runtime)
    run_here(tiny_sweep(root, out, test_envs=[0]))
    report = Report(out, ["validation"])
    assert [cell["n"] for cell in report.cells()] == [1, 1]
    assert all(sheet.title.startswith("toy (data ") for sheet in report.sheets)


def test_training_and_dsi_score_the_same_first_images(images, tmp_path):
    variant = EXACT["exact"] | {"choose": {"threshold": [0.0, 1.0]}}
    limits = {"max_test_images": 7, "max_validation_images": 5}
    run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, dsi={"exact": variant}, **limits))
    ((record,),) = records(tmp_path).values()
    (path,) = tmp_path.glob(f"dsi/*/{layout.DSI_RESULTS}")
    untouched = json.loads(path.read_text())["models"][0]["results"][0]
    assert (untouched["test"]["images"], untouched["test"]["accuracy"]) == (7, record["env0_in_acc"])
    assert untouched["validation"]["accuracy"] == pytest.approx((record["env1_out_acc"] + record["env2_out_acc"]) / 2)
    assert {record[f"env{env}_out_acc"] for env in range(3)} <= {right / 5 for right in range(6)}


def test_the_leave_one_out_rule_and_the_expansion_function_in_a_sweep(images, tmp_path):
    run_here(
        tiny_sweep(
            images, tmp_path, test_envs=[0], selection=["leave_one_out"], dsi=EXACT, variation={"expansion": True}
        )
    )
    runs, report = records(tmp_path), Report(tmp_path)
    scores = [
        b["env1_in_acc"] + c["env2_in_acc"]
        for b, c in zip(runs["ERM", (0, 1), 0, 0], runs["ERM", (0, 2), 0, 0], strict=True)
    ]
    base, with_dsi = json.loads(report.render("json"))["cells"]
    assert base["trials"][0]["step"] == with_dsi["trials"][0]["step"] == [0, 3, 6][scores.index(max(scores))]
    assert "toy: expansion function for a" in [plot.title for plot in report.plots()]


@pytest.mark.parametrize(
    ("values", "devices", "threads"),
    [
        ({"command_launcher": "multi_gpu", "jobs_per_gpu": 2}, ["3", "GPU-ab", "3", "GPU-ab"], "3"),
        ({"command_launcher": "local"}, ["3"], "12"),
        ({"command_launcher": "local", "workers": 5}, ["3"] * 5, "2"),
    ],
)
def test_workers_share_the_visible_gpus_and_the_cores(values, devices, threads, images, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-ab,-1,0")
    monkeypatch.setenv("OODBENCH_CORES", "12")
    sweep = tiny_sweep(images, tmp_path, **values)
    environments = worker_environments(sweep, plan_sweep(sweep))
    assert [(env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) for env in environments] == [
        (gpu, threads) for gpu in devices
    ]


def test_two_datasets_may_not_share_a_name(tmp_path):
    folders = [str(write_images(tmp_path / name / "toy", count=5)) for name in "ab"]
    with pytest.raises(UserError, match="same name"):
        plan_sweep(read_sweep(datasets=folders))
