"""Runs on cached embeddings, against the same runs on pixels."""

import json
import shutil

import numpy as np
import pytest
import torch

from oodbench import train
from oodbench.compute import interruption
from oodbench.core import layout, progress
from oodbench.datasets.cache import ImageCache
from oodbench.datasets.trial import TrialData
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.stages import features as stage
from oodbench.networks.featurizer import Featurizer
from oodbench.results.predictions import FILE_NAME
from oodbench.training import features
from oodbench.training.batches import as_floats
from oodbench.training.models import Classifier
from tests.helpers import TINY, dataset, records, run_here, tiny_sweep, write_images

IMAGES = 3 * 40


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(features, "_BLOCK", 16)
    monkeypatch.setattr(stage, "_IMAGES_PER_SHARD", 50)


@pytest.fixture
def embedded(monkeypatch):
    """How many images each call of the backbone took."""
    counts, embed = [], Featurizer.embed
    monkeypatch.setattr(Featurizer, "embed", lambda self, images: counts.append(len(images)) or embed(self, images))
    return counts


def frozen_sweep(images, root, name, hparams=None, **overrides):
    hparams = {"tuning": "head", "feature_views": 2, "resnet_dropout": 0.1} | (hparams or {})
    overrides = {"test_envs": [0], "cache_dir": str(root / "cache")} | overrides
    return tiny_sweep(images, root / name, hparams=hparams, **overrides)


@pytest.mark.parametrize(
    "hparams",
    [{"data_augmentation": False}, {"tuning": "adapter"}, {"augmentation": "trivialaugment", "class_balanced": True}],
    ids=["plain", "adapter", "policy"],
)
def test_a_cached_run_equals_an_uncached_one(hparams, images, tmp_path, monkeypatch):
    cached = run_here(frozen_sweep(images, tmp_path, "cached", hparams))
    assert not list(tmp_path.glob("cache/images/*.npy"))
    monkeypatch.setenv("OODBENCH_FEATURE_CACHE", "0")
    uncached = run_here(frozen_sweep(images, tmp_path, "uncached", hparams))
    assert [job.stage for job in cached.jobs] == ["features"] * 3 + ["train"]
    assert [job.stage for job in uncached.jobs] == ["prepare", "train"]
    ((ours,), (theirs,)) = (records(tmp_path / name).values() for name in ("cached", "uncached"))
    for our, their in zip(ours, theirs, strict=True):
        assert our.keys() == their.keys()
        for key, value in our.items():
            assert value == (pytest.approx(their[key], rel=1e-3) if isinstance(value, float) else their[key]), key


def test_each_view_is_embedded_once_for_all_runs_and_sweeps(images, tmp_path, embedded):
    run_here(frozen_sweep(images, tmp_path, "first", n_hparams=2, n_trials=2, steps=2))
    assert sum(embedded) == IMAGES + 2 * 80  # The test domain has no augmented views.
    run_here(frozen_sweep(images, tmp_path, "second", {"tuning": "adapter", "feature_views": 3}, steps=2))
    assert sum(embedded) == IMAGES + 3 * 80
    views = [np.load(path) for path in tmp_path.glob("cache/features/*/*/*.npy")]
    assert len({view.tobytes() for view in views}) == len(views) >= 3 + 2 * 2


def test_images_that_are_already_cached_are_not_decoded_again(images, tmp_path, monkeypatch):
    run_here(frozen_sweep(images, tmp_path / "decoded", "out"))
    run_here(frozen_sweep(images, tmp_path, "fine-tuned", {"tuning": "full"}, steps=1))
    monkeypatch.delattr(ImageCache, "decode")
    run_here(frozen_sweep(images, tmp_path, "out"))
    assert records(tmp_path / "out") == records(tmp_path / "decoded/out")


def test_other_pixels_or_another_precision_are_embedded_anew(tmp_path, embedded):
    images, plain = write_images(tmp_path / "toy", count=5, side=20), {"data_augmentation": False}
    options = {"dataset_options": {"image_size": 20}, "steps": 1}
    run_here(frozen_sweep(images, tmp_path, "first", plain, precision="fp32", **options))
    write_images(images, domains=["b"], count=5, side=20, seed=1)
    run_here(frozen_sweep(images, tmp_path, "second", plain, precision="fp32", **options))
    assert sum(embedded) == 30 + 10
    run_here(frozen_sweep(images, tmp_path, "third", plain, precision="bf16", **options))
    assert sum(embedded) == 30 + 10 + 30


def test_stopping_and_losing_the_cache_change_nothing(images, tmp_path, monkeypatch, embedded):
    run_here(frozen_sweep(images, tmp_path / "calm", "out"))
    once, sweep, stops = sum(embedded), frozen_sweep(images, tmp_path / "stopped", "out"), 0
    # It stops after each new block, and then in the run.
    monkeypatch.setattr(progress, "listeners", [lambda _: sum(embedded) > before and interruption.request()])
    while not list(sweep.folder.glob(f"*/{layout.SNAPSHOT}")) and stops < 20:
        before, stops = sum(embedded) % (2 * once), stops + 1
        interruption._requested.clear()
        with pytest.raises(interruption.Interrupted):
            run_here(sweep)
    assert 6 < stops < 20 and sum(embedded) == 2 * once
    shutil.rmtree(tmp_path / "stopped/cache/features")
    interruption._requested.clear()
    monkeypatch.setattr(progress, "listeners", [])
    run_here(sweep)
    assert records(sweep.folder) == records(tmp_path / "calm/out")
    assert len({path.read_bytes() for path in tmp_path.glob(f"*/out/*/{FILE_NAME}")}) == 1


def test_a_saved_model_gives_the_same_logits_for_images_and_their_embeddings(images, tmp_path):
    sweep = frozen_sweep(images, tmp_path, "out", {"tuning": "adapter"}, cache_dir=None, variation={"expansion": True})
    run_here(sweep)
    model = Classifier(next(sweep.folder.glob("*/step6.safetensors")))
    data = TrialData(folder := dataset(images, image_size=16), folder.load(0), 0, 0.2)
    embeddings = torch.tensor(features.plain_embeddings(model.blueprint, data, 1))
    pixels = as_floats(torch.from_numpy(data.images(1)[np.arange(40)]), model.device)
    torch.testing.assert_close(model(embeddings), model(pixels), rtol=1e-4, atol=1e-4)


def test_only_rows_on_pixels_wait_for_the_image_cache(images, tmp_path):
    rows = {"probe": {"algorithm": "ERM", "hparams": {"tuning": "head"}}, "full": {"algorithm": "ERM"}}
    jobs = plan_sweep(tiny_sweep(images, tmp_path, rows=rows, test_envs=[0])).jobs
    needs = {job.spec["hparams"]["tuning"]: {key.split("/")[0] for key in job.needs} for job in jobs if job.needs}
    assert needs == {"head": {"features"}, "full": {"prepare"}}


def test_the_train_command_fills_and_reads_the_cache(images, tmp_path, embedded):
    flags = ["--dataset", str(images), "--test_envs", "0", "--steps", "2", "--cache_dir", str(tmp_path)]
    flags += ["--hparams", json.dumps(TINY["hparams"] | {"tuning": "head"}), "--set", "dataset_options.image_size=16"]
    for seed in "01":
        assert train.main([*flags, "--seed", seed, "--output_dir", str(tmp_path / seed)]) == 0
    assert sum(embedded) == IMAGES + 4 * 80
    assert not list(tmp_path.glob("images/*.npy"))
