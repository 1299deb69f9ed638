"""Whole writes: modes, rival writers, and what killed ones leave."""

import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

from oodbench.core import scratch
from oodbench.core.files import remove_scratch, whole, write_text

KILLED = """
import os, pathlib, sys
from oodbench.core.files import whole
with whole(pathlib.Path(sys.argv[1])) as path:
    path.write_text("half")
    path.with_name(".tmpAb12Cd").write_text("a library's own")
    os.kill(os.getpid(), 9)
"""


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def kill_a_writer(path):
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_every_file_follows_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        write_text(tmp_path / "text", "")
        with whole(tmp_path / "tensors") as path:
            save_file({"x": np.zeros(1)}, path)
        with whole(tmp_path / "model") as path:
            (path / "unet").mkdir(parents=True)
            save_file({"x": np.zeros(1)}, path / "unet" / "weights")
    finally:
        os.umask(before)
    modes = {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in names(tmp_path)}
    folders = dict.fromkeys(["model", "model/unet"], 0o777 & ~umask)
    assert modes == dict.fromkeys(["text", "tensors", "model/unet/weights"], mode) | folders


def test_a_failed_write_keeps_the_old_content_and_leaves_nothing(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(ZeroDivisionError), whole(tmp_path / "file") as path:
        path.write_text("new")
        raise ZeroDivisionError
    with pytest.raises(UnicodeEncodeError):
        write_text(tmp_path / "file", "\ud800")
    assert (names(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old")


def test_the_longest_name_can_be_written(tmp_path):
    write_text(tmp_path / ("n" * 255), "text")
    assert (tmp_path / ("n" * 255)).read_text() == "text"


def test_rival_writers_never_mix(tmp_path):
    def write(number):
        write_text(tmp_path / "file", f"{number:02}" * 10_000)
        assert len(set(np.frombuffer((tmp_path / "file").read_bytes(), np.uint16).reshape(10_000))) == 1
        with whole(tmp_path / "folder") as path:
            path.mkdir()
            for part in "abc":
                (path / part).write_text(str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(40)))
    assert names(tmp_path) == ["file", "folder", "folder/a", "folder/b", "folder/c"]
    assert len({path.read_text() for path in (tmp_path / "folder").iterdir()}) == 1


def test_a_folder_whose_scratch_was_deleted_midway_is_not_put_in_place(tmp_path):
    with pytest.raises(FileNotFoundError, match="scratch was deleted"), whole(tmp_path / "model") as path:
        (path / "unet").mkdir(parents=True)
        remove_scratch(tmp_path)
        (path / "scheduler").mkdir(parents=True)
    assert names(tmp_path) == []


def test_a_jobs_scratch_is_removed_and_nothing_else(tmp_path):
    job = tmp_path / "job"
    kill_a_writer(job / "logits" / "block")
    for name in (".tmpXy34Zw", ".snapshot.safetensors.part", ".notes", "kept.part"):
        (job / name).touch()
    (tmp_path / ".tmpXy34Zw").touch()
    (job / "link").symlink_to(tmp_path)
    remove_scratch(job)
    assert sorted(os.listdir(job)) == [".notes", "kept.part", "link", "logits"]
    assert not os.listdir(job / "logits")
    assert (tmp_path / ".tmpXy34Zw").exists()


def test_the_next_writer_removes_a_dead_ones_scratch(tmp_path):
    kill_a_writer(tmp_path / "images")
    (tmp_path / ".mine.part").touch()
    assert len(os.listdir(tmp_path)) == 2
    write_text(tmp_path / "other", "")
    assert names(tmp_path) == [".mine.part", "other"]


def test_a_live_writers_scratch_stays_however_old(tmp_path):
    with whole(tmp_path / "cache" / "images") as path:
        path.write_text("slow")
        age(tmp_path, days=100)
        scratch.remove_abandoned(tmp_path)
    assert (tmp_path / "cache" / "images").read_text() == "slow"


def test_another_machines_scratch_goes_only_when_long_untouched(tmp_path, monkeypatch):
    kill_a_writer(tmp_path / "cache" / "images")
    monkeypatch.setattr(scratch, "process_space", lambda: "0" * 12)
    left = names(tmp_path)
    age(tmp_path, days=8)
    next(tmp_path.rglob("new")).touch()
    scratch.remove_abandoned(tmp_path)
    assert names(tmp_path) == left
    age(tmp_path, days=8)
    scratch.remove_abandoned(tmp_path)
    assert names(tmp_path) == ["cache"]
