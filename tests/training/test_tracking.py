"""Trackers, read back with their own libraries. Weights & Biases stays offline."""

import json

import pytest

from oodbench.jobs.planner import plan_sweep
from oodbench.results.records import read_run
from tests.helpers import run_here, tiny_sweep
from tests.training.test_history import advanced


def test_tensorboard_shows_each_checkpoint_once_across_a_killed_attempt(images, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    sweep = tiny_sweep(images, tmp_path, test_envs=[0], tracking=["tensorboard"], steps=10, keep_checkpoints="all")
    folder = advanced(sweep, until=3)
    snapshot = (folder / "snapshot.safetensors").read_bytes()
    advanced(sweep, until=6)
    (folder / "snapshot.safetensors").write_bytes(snapshot)
    run_here(sweep)
    events, checkpoints = reader.EventAccumulator(str(folder / "tensorboard")).Reload(), read_run(folder).checkpoints
    assert [event.step for event in events.Scalars("loss")] == [0, 3, 6, 9]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([c.values["loss"] for c in checkpoints])
    validation = [(own.accuracy(1, "out") + own.accuracy(2, "out")) / 2 for own in checkpoints]
    assert [event.value for event in events.Scalars("validation/accuracy")] == pytest.approx(validation)


def test_wandb_gets_one_run_across_a_resume(images, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    sweep = tiny_sweep(images, tmp_path / "out", test_envs=[0], tracking=["wandb"])
    folder = advanced(sweep, until=3)
    (folder / "wandb").rename(folder / "first")  # Attempts within one second would share a folder.
    run_here(sweep)
    wandb.teardown()
    logged = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for path in sorted(folder.glob(f"*/offline-run-*/run-{folder.name}.wandb"))
        for record in wandb_records(path)
        if record.HasField("history")
    ]
    expected = [(own.step, own.values["loss"]) for own in read_run(folder).checkpoints]
    assert [(line["_step"], line["loss"]) for line in logged] == expected


def wandb_records(path):
    """The file is a LevelDB log: a header, then records behind a checksum, a length and a kind. This one is a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = path.read_bytes(), 7
    assert len(data) < 2**15
    while position < len(data):
        end = position + 7 + int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : end])
        position = end


def test_a_broken_tracker_does_not_fail_the_run(images, tmp_path, caplog):
    pytest.importorskip("tensorboard")
    sweep = tiny_sweep(images, tmp_path, test_envs=[0], tracking=["tensorboard"], steps=1)
    (folder := tmp_path / plan_sweep(sweep).jobs[-1].key).mkdir()
    (folder / "tensorboard").write_text("a file in the way")
    run_here(sweep)
    assert read_run(folder).finished
    assert "Going on without tensorboard" in caplog.text
