"""The dry run's estimates against the folders that a launch fills."""

import pytest

from oodbench.jobs.stages import STAGES
from tests.helpers import dataset, run_here, tiny_sweep, write_images


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "overrides",
    [
        {"algorithms": ["ERMPlusPlus"], "keep_checkpoints": "all", "hparams": {"backbone": "mnist_cnn"}},
        {"algorithms": ["DANN+SWAD"]},
        {"hparams": {"tuning": "head", "feature_views": 2}, "steps": 19, "checkpoint_freq": 1},
    ],
    ids=["two networks", "a discriminator", "frozen"],
)
def test_an_estimate_is_near_the_truth(overrides, tmp_path_factory, tmp_path):
    images = tmp_path_factory.getbasetemp() / "ten classes"
    if not images.exists():
        write_images(images, classes=list("abcdefghij"), count=6, side=20)
    known = dataset(images, image_size=16)
    known.expected_sizes = [60] * 3
    sweep = tiny_sweep(images, tmp_path / "out", test_envs=[0], cache_dir=str(tmp_path), **{"steps": 2} | overrides)
    jobs = run_here(sweep).jobs
    folders = {"prepare": tmp_path / "images", "features": tmp_path / "features", "train": sweep.folder / jobs[-1].key}
    for name in {job.stage for job in jobs}:
        specs = [STAGES[name].Spec.parse(job.spec) for job in jobs if job.stage == name]
        assert 1 / 1.5 < STAGES[name].disk_bytes(specs, known) / size_of(folders[name]) < 1.5, name
