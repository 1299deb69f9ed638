"""What a launch hands to SLURM, against a stand-in for its commands. test_slurm.py uses a real one."""

import os
from collections import Counter

import pytest

from oodbench import sweep as sweep_command
from oodbench.core.errors import UserError
from oodbench.jobs import launch
from oodbench.jobs.launchers import slurm as launcher
from oodbench.reports import Report
from tests.helpers import EXACT, records, run_here, tiny_sweep
from tests.jobs.launchers.example import documented_slurm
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


@pytest.mark.parametrize("slurm", [{"prepare": {"partition": "nowhere"}}, {"partition": "nowhere"}])
def test_a_refused_option_is_reported_and_leaves_no_relay(slurm, cluster, submit):
    with pytest.raises(UserError, match="Invalid partition"):
        submit(slurm)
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


GPU_SITES = {
    "the documented example": documented_slurm(),
    "a partition for select alone": {
        "partition": "gpu",
        "options": {"constraint": "a100"},
        "select": {"partition": "cpu"},
    },
    "a typed GPU and a QOS": {"partition": "gpu", "options": {"gres": "gpu:a100:1,tmp:1G", "qos": "gpu"}},
    "options per GPU": {
        "partition": "gpu",
        "cpu_partition": "cpu",
        "options": {"gpus_per_node": 1, "mem_per_gpu": "9G", "gpu-bind": "closest", "nodelist": "big"},
    },
    "another resource": {"partition": "gpu", "cpu_partition": "cpu", "options": {"gres": "tmp:1G"}},
}


@pytest.mark.parametrize("slurm", GPU_SITES.values(), ids=GPU_SITES)
def test_cpu_stages_are_accepted_by_a_site_that_keeps_its_gpu_partition_for_gpus(slurm, cluster, submit, tmp_path):
    cluster.configure(GresTypes="gpu")
    cluster.set_policy(strict=True)
    submit(slurm, test_envs=[0], dsi=EXACT)
    places = {job["options"]["job-name"].partition("-")[2]: job["options"].get("partition") for job in cluster.queue()}
    assert {stage for stage, partition in places.items() if partition == "gpu"} == {"train", "diffusion", "transfer"}
    assert {"prepare", "select", "dsi"} < places.keys()
    stated = {name.replace("_", "-"): str(value) for name, value in slurm["options"].items()}
    assert all(value in cluster.queue("train")[0]["options"][name] for name, value in stated.items())
    assert not [path for path in (tmp_path / "out/sweep/slurm").iterdir() if not path.name[0].isdigit()]
    assert len(list(tmp_path.glob("out/sweep/slurm/*.pkl"))) == len(cluster.submitted())


def test_a_sweep_without_gpus_keeps_its_constraint_in_every_stage(cluster, submit):
    submit({"partition": "work", "options": {"constraint": "x86"}}, test_envs=[0], dsi=EXACT)
    assert {(job["options"]["partition"], job["options"]["constraint"]) for job in cluster.queue()} == {("work", "x86")}


def test_a_job_that_cannot_use_its_gpu_fails(cluster, submit, command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cluster.configure(GresTypes="gpu")
    submit(test_envs=[0])
    cluster.run(cluster.next_ready())
    cluster.run(cluster.next_ready(), status=1)
    assert "prepare 1 done train 1 failed" in command("status")
    assert "a GPU was given" in command("status")


def test_a_refusal_for_time_is_an_error_and_no_submit_limit(cluster, submit):
    cluster.set_policy(max_minutes=300)
    with pytest.raises(UserError, match=r"refused a train job.*QOSMaxWallDurationPerJobLimit"):
        submit({"train": {"time": 600}})
    assert not cluster.queue("relay")


def test_a_relay_that_is_refused_ends_and_status_says_why(cluster, submit, command):
    cluster.set_policy(max_minutes=300)
    submit({"max_submitted": 2, "train": {"time": 600}})
    cluster.run(cluster.next_ready())
    cluster.run(cluster.next_ready(), status=1)
    assert not cluster.queue()
    assert "has ended. Launch again. SLURM refused a train job: sbatch: error: QOSMaxWall" in command("status")


def test_relays_give_up_where_there_is_never_room(cluster, submit, command, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "_MAX_IDLE_RELAYS", 2)
    cluster.configure(submit_limit=1)
    submit()
    cluster.set_state(ids(cluster.queue()), "COMPLETED")
    launcher._relay(tmp_path / "out")
    cluster.set_state(ids(cluster.queue()), "COMPLETED")
    with pytest.raises(UserError):
        launcher._relay(tmp_path / "out")
    assert not cluster.queue()
    assert "has left no room" in command("status")


@pytest.mark.parametrize("named_by", ["clusters", "cluster", "SLURM_CLUSTERS"])
def test_another_cluster_and_the_shells_defaults_break_nothing(named_by, cluster, submit, command, monkeypatch):
    cluster.set_policy(name="far")
    for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
        monkeypatch.setenv(name, "other")
    with monkeypatch.context() as shell:
        shell.setenv("SBATCH_WCKEY", "ours")
        if named_by.isupper():
            shell.setenv(named_by, "far")
        submit({"max_submitted": 4, "options": {} if named_by.isupper() else {named_by: "far"}})
    assert {job["options"]["wckey"] for job in cluster.queue()} == {"ours"}
    assert "train 1 pending, 2 queued" in command("status")
    assert "Cancelled 4" in command("cancel")
    assert not cluster.queue()


@pytest.mark.parametrize("slurm", [{"options": {"clusters": "a,b"}}, {"train": {"options": {"clusters": "a"}}}])
def test_a_sweep_stays_on_one_cluster(slurm, submit):
    with pytest.raises(UserError, match="name one cluster"):
        submit(slurm)
