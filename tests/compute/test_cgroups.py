import os

import psutil
import pytest

from oodbench.compute import cgroups, machine

MB = 2**20
V2 = "30 1 0:26 / {} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "40 36 0:36 / {} rw - cgroup cgroup rw,memory"


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(membership, mount, files):
        (tmp_path / "cgroup").write_text(membership + "\n")
        (tmp_path / "mountinfo").write_text(f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount.format(tmp_path / 'fs')}\n")
        for name, value in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{value}\n")

    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    return confine


@pytest.mark.parametrize(
    ("membership", "mount", "files"),
    [
        ("0::/", V2, {"memory.max": 64 * MB}),
        ("0::/job/step", V2, {"job/memory.max": 64 * MB, "job/step/memory.max": "max", "other/memory.max": MB}),
        ("0::/job/step", V2, {"job/memory.max": 99 * MB, "job/step/memory.high": 64 * MB}),
        ("4:memory:/a/b\n0::/", V1, {"memory.limit_in_bytes": 2**63 - 4096, "a/memory.limit_in_bytes": 64 * MB}),
        ("4:memory:/docker/id/inner", V1.replace(" / ", " /docker/id "), {"inner/memory.limit_in_bytes": 64 * MB}),
    ],
)
def test_the_tightest_limit_around_the_process_is_its_memory(membership, mount, files, confine):
    confine(membership, mount, files)
    assert machine.memory_bytes() == 64 * MB


def test_without_a_limit_the_memory_is_the_machines(confine):
    assert machine.memory_bytes() == psutil.virtual_memory().total
    confine("0::/job", V2, {"job/memory.max": "max"})
    assert machine.memory_bytes() == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000}, 1),
        ({"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_quota_limits_the_cores(files, cores, confine, monkeypatch):
    monkeypatch.delenv("OODBENCH_CORES")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    confine("0::/\n2:cpu,cpuacct:/", V2 if "cpu.max" in files else V1.replace("memory", "cpu,cpuacct"), files)
    assert machine.available_cores() == cores
