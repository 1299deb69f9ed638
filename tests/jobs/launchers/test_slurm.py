"""Against the real SLURM clusters that .ci/with-slurm starts. They never use any other cluster."""

import os
import shutil
import subprocess
from collections import Counter

import psutil
import pytest

from oodbench.jobs.launchers.slurm_queue import Ledger
from oodbench.reports import Report
from tests.helpers import EXACT, FAULTY, TINY_DDPM, records, run_command, summary, tiny_values, wait_for, write_toml
from tests.jobs.launchers.example import documented_slurm

pytestmark = pytest.mark.skipif(
    "OODBENCH_TEST_SLURM" not in os.environ, reason="needs the test cluster: make test-slurm"
)


def queue(*options):
    listing = subprocess.run(["squeue", "--noheader", "--array", *options], capture_output=True, text=True, check=True)
    return listing.stdout.splitlines()


@pytest.fixture(autouse=True)
def empty_queue(monkeypatch):
    """It takes `monkeypatch` so as to end first, while SLURM_CONF still names the test's cluster."""
    yield
    if jobs := queue("--format=%A"):
        subprocess.run(["scancel", *jobs], check=True)
    wait_for(lambda: not queue())


def sweep_file(images, tmp_path, slurm=(), **values):
    slurm = {"cpus": 1, "time": 20, "partition": "main", **dict(slurm)}
    return write_toml(
        tmp_path / "sweep.toml", tiny_values(images, tmp_path / "out", command_launcher="slurm", slurm=slurm, **values)
    )


def launch(file, *flags):
    result = run_command("sweep", "launch", file, *flags)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_equals_a_local_launch(file, tmp_path):
    launch(file, "--command_launcher", "local", "--workers", 2, "--output_dir", tmp_path / "local")
    assert records(tmp_path / "out") == records(tmp_path / "local")
    assert Report(tmp_path / "out").render("json") == Report(tmp_path / "local").render("json")


def test_a_full_graph_gives_the_local_tables(images, tmp_path):
    slurm = {"train": {"pack": 2, "time": 7, "options": {"comment": "it's $(mine)"}}, "transfer": {"pack": 4}}
    variants = {**EXACT, "ddpm": {"denoiser": TINY_DDPM, "groups": "pooled", "threshold": 1.0}}
    file = sweep_file(images, tmp_path, slurm, algorithms=["ERM", "CORAL"], n_hparams=4, test_envs=[0], dsi=variants)
    launch(file)
    queued = [line.split("|") for line in queue("--format=%j|%F|%l|%k")]
    training = [line for line in queued if line[0] == "oodbench-train"]
    # The cluster's MaxArraySize is 3.
    assert sorted(Counter(array for _, array, _, _ in training).values()) == [1, 3]
    assert {(limit, comment) for _, _, limit, comment in training} == {("7:00", "it's $(mine)")}

    tasks = Ledger(tmp_path / "out").tasks
    launch(file)
    assert Ledger(tmp_path / "out").tasks.keys() <= tasks.keys()
    assert "has jobs on SLURM" in run_command("sweep", "launch", file, "--command_launcher", "local").stderr
    wait_for(lambda: not queue(), 400)
    assert_equals_a_local_launch(file, tmp_path)


def test_halving_prunes_the_draws_that_it_prunes_locally(images, tmp_path):
    values = {"test_envs": [0], "n_hparams": 4, "steps": 9, "checkpoint_freq": 2, "selection": ["validation"]}
    file = sweep_file(images, tmp_path, {"train": {"pack": 2}}, **values, prune="halving")
    launch(file)
    wait_for(lambda: not queue(), 400)
    assert "halving 1 done train 1 done, 3 pruned" in summary(tmp_path / "out")
    assert_equals_a_local_launch(file, tmp_path)


@pytest.mark.parametrize("how", ["time limit warning", "requeue from outside"])
def test_a_job_requeued_in_mid_training_resumes_exactly(how, images, tmp_path, faults):
    (faults / "slow").touch()
    streaming = tmp_path / "streaming.py"
    streaming.write_text("from oodbench.datasets import cache\ncache.memory_bytes = lambda: 0\n")
    values = {**FAULTY, "plugins": [*FAULTY["plugins"], str(streaming)], "cache_dir": str(tmp_path / "cache")}
    file = sweep_file(
        images, tmp_path, **values, hparams={"fault": "slow"}, steps=200, checkpoint_freq=50, test_envs=[0], dsi=EXACT
    )
    launch(file)
    pid = wait_for(lambda: (faults / "reached").exists() and (faults / "reached").read_text())
    assert psutil.Process(int(pid)).num_threads() >= 3
    assert not list(tmp_path.glob("cache/images/*.npy"))
    (job,) = queue("--name=oodbench-train", "--format=%i")
    subprocess.run(
        ["scancel", "--signal=USR2", job] if how == "time limit warning" else ["scontrol", "requeue", job], check=True
    )
    wait_for(lambda: any(tmp_path.glob("out/*/snapshot.safetensors")))
    (faults / "slow").unlink()
    wait_for(lambda: not queue(), 400)
    assert "Resuming at step" in next(tmp_path.glob("out/*/log.txt")).read_text()
    assert_equals_a_local_launch(file, tmp_path)


def test_cancelling_leaves_nothing_running_and_deleting_spares_what_runs(images, tmp_path, faults):
    (faults / "slow").touch()
    file = sweep_file(
        images,
        tmp_path,
        {"max_submitted": 5},
        **FAULTY,
        hparams={"fault": "slow"},
        steps=5000,
        checkpoint_freq=5000,
        n_trials=2,
    )
    launch(file)
    wait_for((faults / "reached").exists)
    assert "Deleted 0" in run_command("sweep", "delete_incomplete", file).stdout
    assert "running" in summary(tmp_path / "out")
    assert "Cancelled" in run_command("sweep", "cancel", file).stdout
    assert not queue()
    assert summary(tmp_path / "out").startswith("prepare 1 done train 6 pending")
    assert any(tmp_path.glob("out/*/snapshot.safetensors"))


def test_a_sweep_over_the_site_s_submit_limit_completes_despite_failures(images, tmp_path, faults, monkeypatch):
    # Per-user limits need SLURM's accounting database, so a wrapper refuses as sbatch then would.
    wrapper = tmp_path / "bin/sbatch"
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/bash\n"
        "last=$(grep -oP 'array=0-\\K\\d+' \"$1\")\n"
        "if (( $(squeue -hr | wc -l) + ${last:-0} + 1 > 4 )); then\n"
        "  echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; exit 1\n"
        f'fi\nexec {shutil.which("sbatch")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    for fault in ("raises", "memory"):
        (faults / fault).touch()
    file = sweep_file(
        images, tmp_path, **FAULTY, grid={"fault": ["none", "raises", "memory"]}, test_envs=[0], dsi=EXACT
    )
    assert "A relay job submits them" in launch(file)
    wait_for(lambda: not queue(), 400)
    assert "train 1 done, 2 failed select 1 partial transfer 1 partial dsi 1 partial" in summary(tmp_path / "out")
    assert "the plug-in gave up" in summary(tmp_path / "out")
    assert "ended without a result" in summary(tmp_path / "out")
    assert [cell["n"] for cell in Report(tmp_path / "out", ["validation"]).cells()] == [1, 1]

    shutil.rmtree(faults)
    launch(file)
    wait_for(lambda: not queue(), 400)
    assert (
        summary(tmp_path / "out")
        == "prepare 1 done diffusion 1 done train 3 done select 1 done transfer 1 done dsi 1 done"
    )


def test_status_names_a_job_that_cannot_start_and_a_changed_sweep_cancels_what_it_replaces(images, tmp_path):
    file = sweep_file(images, tmp_path, {"time": 90}, test_envs=[0])
    launch(file)
    wait_for(lambda: "holding jobs back (PartitionTimeLimit)" in summary(tmp_path / "out"))
    before = queue("--name=oodbench-train", "--format=%i")
    launch(file, "--hparams", '{"lr": 0.5}')
    after = queue("--name=oodbench-train", "--format=%i")
    assert len(before) == len(after) == 1
    assert before != after


def test_an_option_that_slurm_rejects_is_reported_and_queues_nothing(images, tmp_path):
    result = run_command("sweep", "launch", sweep_file(images, tmp_path), "--slurm_partition", "nowhere")
    assert result.returncode == 2
    assert "nvalid partition" in result.stderr.splitlines()[-1]
    assert not queue()


def test_the_documented_example_is_accepted_and_a_gpu_that_does_not_work_fails_its_job(images, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", os.environ["OODBENCH_TEST_GPU_CLUSTER"])
    # On a machine with a real GPU, too, the job must find none.
    (blind := tmp_path / "blind.py").write_text("import torch\ntorch.cuda.is_available = lambda: False\n")
    values = {"command_launcher": "slurm", "slurm": documented_slurm(), "plugins": [str(blind)]}
    launch(
        write_toml(tmp_path / "sweep.toml", tiny_values(images, tmp_path / "out", test_envs=[0], dsi=EXACT, **values))
    )
    places = {name: rest for name, *rest in (line.split("|") for line in queue("--states=all", "--format=%j|%P|%f"))}
    assert places["oodbench-train"] == places["oodbench-transfer"] == ["gpu", "a100"]
    assert places["oodbench-select"] == ["cpu", "(null)"]
    assert places["oodbench-prepare"][1] == places["oodbench-dsi"][1] == "(null)"
    wait_for(lambda: not queue(), 400)
    assert "prepare 1 done" in summary(tmp_path / "out")
    assert "train 1 failed" in summary(tmp_path / "out")
    assert "a GPU was given" in summary(tmp_path / "out")
    assert not records(tmp_path / "out")


def test_a_shells_defaults_for_squeue_and_scancel_hide_no_job(images, tmp_path, monkeypatch):
    file = sweep_file(images, tmp_path, {"options": {"begin": "now+1hour"}}, test_envs=[0])
    with monkeypatch.context() as shell:
        for name in ("SQUEUE_PARTITION", "SQUEUE_NAMES", "SQUEUE_ACCOUNT", "SCANCEL_PARTITION", "SCANCEL_NAME"):
            shell.setenv(name, "other")
        launch(file)
        assert "train 1 queued" in summary(tmp_path / "out")
        assert "Cancelled 2" in run_command("sweep", "cancel", file).stdout
    assert not queue()
