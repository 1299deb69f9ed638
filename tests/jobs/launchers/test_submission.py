"""What a launch hands to SLURM, against a stand-in for its commands. test_slurm.py uses a real one."""

import os
from collections import Counter

import pytest

from oodbench import sweep as sweep_command
from oodbench.core.errors import UserError
from oodbench.jobs import launch
from oodbench.reports import Report
from tests.helpers import EXACT, records, run_here, tiny_sweep
from tests.jobs.launchers.stand_in_slurm import Cluster


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path / "cluster")
    monkeypatch.setenv("PATH", f"{cluster.install()}:{os.environ['PATH']}")
    return cluster


@pytest.fixture
def submit(cluster, images, tmp_path):
    def submit(slurm=(), **values):
        slurm = {"cpus": 1, **dict(slurm)}
        assert launch(tiny_sweep(images, tmp_path / "out", command_launcher="slurm", slurm=slurm, **values))

    return submit


@pytest.fixture
def command(tmp_path, capsys):
    def command(name):
        capsys.readouterr()
        assert sweep_command.main([name, "--output_dir", str(tmp_path / "out")]) == 0
        return " ".join(capsys.readouterr().out.split())

    return command


def ids(jobs):
    return [job["id"] for job in jobs]


def test_packs_fill_arrays_under_the_sites_size(cluster, submit):
    cluster.configure(MaxArraySize=3)
    submit({"pack": 2, "max_running": 2}, n_hparams=5)
    training = cluster.queue("train")
    assert list(Counter(job["array"] for job in training).values()) == [3, 3, 2]  # 15 runs
    assert {job["options"]["array"] for job in training} == {"0-2%2", "0-1%2"}
    assert not cluster.queue("relay")


def test_each_stage_waits_for_all_arrays_of_its_inputs(cluster, submit):
    cluster.configure(MaxArraySize=2)
    submit(test_envs=[0], n_hparams=3, dsi=EXACT)
    inputs = {
        "train": ["prepare"],
        "diffusion": ["prepare"],
        "select": ["train"],
        "transfer": ["select", "diffusion"],
        "dsi": ["transfer"],
    }
    assert "dependency" not in cluster.queue("prepare")[0]["options"]
    for stage, earlier in inputs.items():
        assert cluster.queue(stage)
        for job in cluster.queue(stage):
            kind, *arrays = job["options"]["dependency"].split(":")
            assert kind == "afterany"
            assert {other["array"] for name in earlier for other in cluster.queue(name)} <= {*arrays}


def test_each_stage_gets_its_resources_and_options_stay_text(cluster, submit):
    cluster.configure(GresTypes="gpu")
    options = {"comment": "it's $(mine)", "exclusive": True, "mail_type": "FAIL", "contiguous": False}
    slurm = {"partition": "gpu", "account": "lab", "memory": "32G", "cpus": 6, "options": options}
    submit(slurm | {"diffusion": {"time": 720, "gpus": 0}, "select": {"partition": "cpu"}}, test_envs=[0], dsi=EXACT)
    train, diffusion, select = (cluster.queue(stage)[0]["options"] for stage in ("train", "diffusion", "select"))
    expected = {
        "partition": "gpu",
        "account": "lab",
        "mem": "32G",
        "cpus-per-task": "6",
        "gres": "gpu:1",
        "time": "240",
    }
    expected |= {"comment": "it's $(mine)", "exclusive": True, "mail-type": "FAIL", "contiguous": None, "requeue": True}
    assert {name: train.get(name) for name in expected} == expected
    assert (diffusion["time"], diffusion.get("gres")) == ("720", None)
    assert (select["partition"], select.get("gres")) == ("cpu", None)


def test_a_refused_option_is_reported_and_leaves_no_relay(cluster, submit):
    with pytest.raises(UserError, match="Invalid partition"):
        submit({"prepare": {"partition": "nowhere"}})
    assert not cluster.queue()


def test_a_relaunch_submits_only_what_is_new_or_lost(cluster, submit):
    submit()
    first = ids(cluster.queue())
    submit()
    assert ids(cluster.queue()) == first
    assert len(cluster.submitted("train")) == 3
    submit(n_trials=2)
    assert len(cluster.submitted("train")) == len(cluster.queue("train")) == 6
    cluster.set_state(ids(cluster.queue("train"))[:1], "NODE_FAIL")
    submit(n_trials=2)
    assert (len(cluster.submitted("train")), len(cluster.queue("train"))) == (7, 6)


def test_cancel_ends_this_sweeps_jobs_and_its_relay_and_no_others(cluster, submit, command, images, tmp_path):
    launch(tiny_sweep(images, tmp_path / "other", command_launcher="slurm"))
    others = ids(cluster.queue())
    submit({"max_submitted": 4}, n_trials=2)
    assert cluster.queue("relay")
    assert "Cancelled" in command("cancel")
    assert ids(cluster.queue()) == others
    assert "train 6 pending" in command("status")


def test_the_relay_submits_the_rest_under_the_sweeps_limit_though_jobs_die(cluster, submit, command):
    submit({"max_submitted": 5}, n_trials=2)
    assert len(cluster.submitted("train")) < 6
    while job := cluster.next_ready():
        if job in cluster.queue("train"):
            cluster.set_state([job["id"]], "OUT_OF_MEMORY")
        else:
            cluster.run(job)
    assert not cluster.queue()
    assert len(cluster.submitted("train")) == 6
    assert cluster.state()["longest_queue"] <= 5
    assert "train 6 failed" in command("status")


def test_the_scripts_give_the_local_results_under_the_sites_limit(cluster, submit, images, tmp_path):
    cluster.configure(submit_limit=3)
    values = {"test_envs": [0], "n_hparams": 2, "dsi": EXACT}
    submit({"pack": 2}, **values)
    assert not cluster.submitted("dsi")
    while job := cluster.next_ready():
        cluster.run(job)
    assert not cluster.queue()

    run_here(tiny_sweep(images, tmp_path / "local", **values))
    assert len(records(tmp_path / "out")) == 2
    assert records(tmp_path / "out") == records(tmp_path / "local")
    assert Report(tmp_path / "out").render("json") == Report(tmp_path / "local").render("json")
    before = ids(cluster.submitted())
    submit({"pack": 2}, **values)
    assert ids(cluster.submitted()) == before
