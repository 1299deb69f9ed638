"""What a run stores besides its records: predictions, and the checkpoints that its metric selects."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

from oodbench.core import layout
from oodbench.datasets.trial import TrialData
from oodbench.jobs.stages.base import Work
from oodbench.jobs.stages.train import TRAIN
from oodbench.results.predictions import FILE_NAME, read_predictions
from oodbench.results.records import read_run
from oodbench.training.batches import as_floats
from oodbench.training.models import Classifier
from tests.helpers import dataset, enter_plan, records, run_here, stamps, tiny_sweep, write_images


def kept(folder):
    return {int(path.stem.removeprefix("step")) for path in folder.glob("step*")}


def advanced(sweep, until):
    plan = enter_plan(sweep)
    job = plan.jobs[-1]
    TRAIN.advance(TRAIN.Spec.parse(job.spec), Work(job, sweep.folder, sweep.folder / job.key, plan.runtime), until)
    return sweep.folder / job.key


def test_predictions_are_the_saved_models_and_the_metric_keeps_its_picks(images, tmp_path):
    options = {"split": "fixed", "test_envs": [0], "validation_envs": [1], "steps": 12, "checkpoint_freq": 1}
    every, some = (
        tmp_path / name / run_here(tiny_sweep(images, tmp_path / name, **options, **own)).jobs[-1].key
        for name, own in [("every", {"keep_checkpoints": "all"}), ("some", {"metric": "nll"})]
    )
    assert every.name == some.name
    data = TrialData(folder := dataset(images, image_size=16), folder.load(0), 0, 0.2)
    splits = {"env0_in": data.split(0).inside, "env1_out": data.validation_images(1), "env2_out": data.split(2).outside}
    losses = {split: [] for split in splits}
    for step, values in read_run(some).checkpoints:
        model = Classifier(layout.checkpoint(every, step))
        for env, (split, indices) in enumerate(splits.items()):
            expected = (
                model(as_floats(torch.from_numpy(data.images(env)[indices]), model.device)).cpu().double().softmax(1)
            )
            stored = read_predictions(some).get(split, step)
            assert stored.indices.tolist() == indices.tolist()
            assert stored.hits.mean() == values[f"{split}_acc"]
            np.testing.assert_allclose(stored.probabilities, expected, atol=1e-3)
            losses[split].append(log_loss(data.labels(env)[indices], expected, labels=[0, 1]))
    assert kept(some) == {11, np.argmin(losses["env1_out"]), np.argmin(losses["env2_out"])}


def test_another_metric_trains_again_only_without_predictions(images, tmp_path):
    run_here(tiny_sweep(images, tmp_path, test_envs=[0]))
    before = stamps(tmp_path, f"*/{layout.RESULTS}")
    run_here(tiny_sweep(images, tmp_path, test_envs=[0], metric="macro_f1"))
    next(tmp_path.glob(f"*/{FILE_NAME}")).unlink()
    run_here(tiny_sweep(images, tmp_path, test_envs=[0]))
    assert stamps(tmp_path, f"*/{layout.RESULTS}") == before
    run_here(tiny_sweep(images, tmp_path, test_envs=[0], metric="nll"))
    assert list(tmp_path.glob(f"*/{FILE_NAME}"))


@pytest.mark.parametrize("keep", ["all", "none"])
def test_a_paused_run_ends_as_an_undisturbed_one_whatever_it_had_kept(keep, images, tmp_path):
    paused = advanced(tiny_sweep(images, tmp_path / "paused", test_envs=[0], keep_checkpoints=keep), until=3)
    assert [checkpoint.step for checkpoint in read_run(paused).checkpoints] == [0, 3]
    assert len(read_predictions(paused).get("env1_out", 3)) == 8
    for name in ("paused", "calm"):
        run_here(tiny_sweep(images, tmp_path / name, test_envs=[0], keep_checkpoints="all"))
    assert records(tmp_path / "paused") == records(tmp_path / "calm")
    assert kept(paused) == {0, 3, 6}
    assert len({path.read_bytes() for path in tmp_path.glob(f"*/*/{FILE_NAME}")}) == 1


@pytest.mark.parametrize("algorithm", ["ERM", "ERM+SWAD"])
def test_a_domain_with_nothing_held_out_has_no_figure(algorithm, tmp_path):
    images = write_images(tmp_path / "toy", count=5)
    lines = []
    for path in sorted(images.rglob("*.png")):
        domain, label = path.parts[-3:-1]
        lines.append(f"{path},{label},{domain},{'val' if path.stem < '002' and domain != 'b' else 'train'}")
    (tmp_path / "toy.csv").write_text("\n".join(["path,label,domain,split", *lines]))
    sweep = tiny_sweep(tmp_path / "toy.csv", tmp_path / "out", split="all", algorithms=[algorithm], steps=2)
    values = read_run(sweep.folder / run_here(sweep).jobs[-1].key).checkpoints[-1].values
    assert {key for key in values if key.endswith("_acc")} == {"env0_out_acc", "env2_out_acc"}
