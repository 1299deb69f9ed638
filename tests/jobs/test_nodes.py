"""Several nodes in one folder, on a file system whose `flock` does not reach from one to another."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock, Timeout

from oodbench.core import layout, locks, scratch
from oodbench.core.errors import UserError
from oodbench.core.files import write_json
from oodbench.jobs import inspection, launch, store
from tests.helpers import enter_plan, run_here, summary, tiny_sweep, wait_for


@pytest.fixture
def node(monkeypatch, tmp_path_factory):
    """Setting `node.name` moves the calling thread to that node."""
    node, private = threading.local(), tmp_path_factory.mktemp("locks")
    node.name = "login"
    monkeypatch.setattr(locks, "_node", lambda: node.name)
    monkeypatch.setattr(locks, "FileLock", lambda path: FileLock(private / f"{node.name}{hash(path)}"))
    return node


def test_nodes_that_race_for_a_lock_take_turns(node, tmp_path):
    inside, together = [], threading.Barrier(4)

    def work(name):
        node.name = name
        together.wait()
        with locks.holding(tmp_path / "lock"):
            inside.append(name)
            time.sleep(0.01)
            inside.append(name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert inside[::2] == inside[1::2]
    assert not list(tmp_path.iterdir())


def test_a_claim_lasts_while_its_holder_lives_and_then_lapses(node, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.01)
    with locks.holding(tmp_path / "lock"):
        (claim,) = tmp_path.iterdir()
        os.utime(claim, (0, 0))
        wait_for(lambda: claim.stat().st_mtime)
    claim.touch()  # As a killed holder leaves it.
    assert not locks.is_held(tmp_path / "lock")
    node.name = "other"
    with pytest.raises(Timeout), locks.holding(tmp_path / "lock", 0):
        pass
    os.utime(claim, (0, time.time() - locks.CLAIM_SECONDS - 1))
    with locks.holding(tmp_path / "lock", 0):
        assert not claim.exists()


def test_a_job_on_another_node_is_running_and_is_not_deleted(node, images, tmp_path):
    folder = tmp_path / enter_plan(tiny_sweep(images, tmp_path, test_envs=[0])).jobs[-1].key
    folder.mkdir()
    with store.job_lock(folder):
        node.name = "other"
        assert "train 1 running" in summary(tmp_path)
        assert inspection.delete_incomplete(tmp_path, lambda _: True) == 0
    assert inspection.delete_incomplete(tmp_path, lambda _: True) == 1


def test_a_launcher_on_another_node_is_neither_joined_nor_signalled(node, images, tmp_path):
    sweep = tiny_sweep(images, tmp_path)
    enter_plan(sweep)
    with store.sole_launcher(tmp_path):
        write_json(tmp_path / store.LAUNCHER_ADDRESS, {"host": "login1", "pid": os.getpid(), "process_space": "far"})
        node.name = "other"
        with pytest.raises(UserError, match=r"another launcher.*another machine"):
            launch(sweep)
        with pytest.raises(UserError, match="runs on login1"):
            inspection.cancel(tmp_path)


def test_no_scratch_of_any_node_or_plan_outlives_a_relaunch(images, tmp_path, monkeypatch):
    sweep = tiny_sweep(images, tmp_path, test_envs=[0], steps=1)
    finished = tmp_path / run_here(sweep).jobs[-1].key
    write_json(tmp_path / "earlier" / layout.JOB, {})
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(scratch, "process_space", lambda: "0" * 12)
        folders = [finished, tmp_path / "earlier", tmp_path / layout.SWEEP, tmp_path / layout.TRANSFER_CACHE / "key"]
        left = [path for folder in folders for path in (scratch.new_scratch(folder), folder / ".tmpAb12Cd")]
    left.append(finished / layout.SNAPSHOT)
    for path in [*left, mine := tmp_path / "notes/.draft.part"]:
        write_json(path, {})
    assert launch(sweep)
    assert [path for path in [*left, mine] if path.exists()] == [mine]
