"""Which images a step gets."""

import numpy as np
import pytest
import torch

from oodbench.datasets.trial import TrialData
from oodbench.jobs.planner import plan_sweep
from oodbench.results.parts import scored_split, unlabeled_images
from oodbench.results.records import read_run
from oodbench.training.runner import Runner
from oodbench.training.sampling import TrainingBatches
from oodbench.training.spec import TrainSpec
from tests.algorithms.toy import build, toy_hparams
from tests.helpers import dataset, run_here, tiny_sweep, write_images

ADAPTING = {"algorithms": ["CORAL"], "task": "domain_adaptation", "uda_holdout_fraction": 0.3}


def planned(images, output, hparams=None, **overrides):
    """The last run's data and spec, without augmentation unless it is asked for."""
    sweep = tiny_sweep(images, output, hparams={"data_augmentation": False} | (hparams or {}), **overrides)
    spec = TrainSpec.parse(plan_sweep(sweep).jobs[-1].spec)
    return TrialData(folder := dataset(images, image_size=16), folder.load(0), spec.trial_seed, 0.2), spec


def batches(data, spec, steps=1):
    return list(TrainingBatches(data, spec, torch.device("cpu")).over(range(steps)))


def positions(data, env, x):
    """Of these images in their domain."""
    known = {pixels.tobytes(): index for index, pixels in enumerate(data.images(env)[np.arange(len(data.labels(env)))])}
    return [known[(255 * image).round().byte().permute(1, 2, 0).numpy().tobytes()] for image in x]


@pytest.mark.parametrize("balanced", [False, True])
def test_batches_are_numpy_s_choice_from_the_in_splits(balanced, tmp_path):
    write_images(tmp_path / "toy", classes=["common"], count=45)
    write_images(tmp_path / "toy", classes=["rare"], count=5, seed=1)
    data, spec = planned(tmp_path / "toy", tmp_path, {"batch_size": 200, "class_balanced": balanced}, test_envs=[1])
    batch, random = batches(data, spec, steps=3)[2], np.random.default_rng([spec.seed, 2])
    for env, (x, y) in zip([0, 2], batch.split(), strict=True):
        inside = data.split(env).inside
        labels = data.labels(env)[inside]
        expected = random.choice(inside, 200, p=0.5 / np.bincount(labels)[labels] if balanced else None)
        assert positions(data, env, x) == expected.tolist()
        assert y.tolist() == data.labels(env)[expected].tolist()
    assert batch.unlabeled is None and batch.domain_ids is None


def test_unlabelled_images_are_domainbed_s_and_are_neither_augmented_nor_scored(images, tmp_path):
    # From DomainBed's misc.split_dataset as its train script calls it: 40 images, domain 2, trial 1.
    unlabeled = [29, 34, 39, 13, 35, 6, 20, 33, 10]
    inside = [11, 15, 12, 9, 4, 28, 32, 30, 24, 31, 8, 23, 38, 27, 18, 5, 37, 17, 1, 22, 3, 19, 14]
    hparams, options = {"batch_size": 100, "data_augmentation": True}, {"test_envs": [2], "n_trials": 2}
    data, spec = planned(images, tmp_path, hparams, **options, **ADAPTING)
    assert unlabeled_images(data, 2, spec.protocol).tolist() == unlabeled
    assert scored_split(data, 2, spec.protocol, tested=True).inside.tolist() == inside
    (batch,) = batches(data, spec)
    assert len(batch.unlabeled) == 100 and set(positions(data, 2, batch.unlabeled)) == set(unlabeled)
    (without,) = batches(*planned(images, tmp_path, hparams, **options, algorithms=["CORAL"]))
    assert torch.equal(batch.x, without.x)


def test_a_replayable_step_gets_the_whole_batch(tmp_path):
    images = write_images(tmp_path / "toy", domains="abcd", count=5)
    (batch,) = batches(*planned(images, tmp_path, {"domains_per_step": 2}, test_envs=[0], **ADAPTING))
    algorithm, seen = build("ERM", toy_hparams("ERM")), []
    assert algorithm.replayable
    vars(algorithm)["train_step"] = lambda given: seen.append(given) or {}
    Runner(algorithm).step(batch)
    assert seen[0].n_domains == 2
    assert seen[0].unlabeled is batch.unlabeled and seen[0].domain_ids is batch.domain_ids


def test_with_many_domains_a_step_takes_eight_and_the_run_says_so(tmp_path):
    images = write_images(tmp_path / "toy", domains=[f"camera{number:02}" for number in range(36)], count=5)
    options = {"split": "fixed", "test_envs": [0, 1], "validation_envs": [2]}
    data, spec = planned(images, tmp_path, **options)
    drawn = batches(data, spec, steps=40)
    assert {position for batch in drawn for position in batch.domain_ids.tolist()} == set(range(33))
    for batch in drawn[:3]:
        assert batch.n_domains == 8 == len(batch.domain_ids.unique()) and len(batch.x) == 8 * 4
        for position, (x, _) in zip(batch.domain_ids.tolist(), batch.split(), strict=True):
            env = spec.train_envs[position]
            assert set(positions(data, env, x)) <= set(data.split(env).inside)
    run = read_run(tmp_path / "out" / run_here(tiny_sweep(images, tmp_path / "out", steps=1, **options)).jobs[-1].key)
    assert run.hparams["domains_per_step"] == 8
    assert {key for key in run.checkpoints[0].values if key.endswith("_in_acc")} == {"env0_in_acc", "env1_in_acc"}
    assert sum(key.endswith("_out_acc") for key in run.checkpoints[0].values) == 36
