import json

import numpy as np
import pytest
import torch

from oodbench import train
from oodbench.compute import interruption
from oodbench.core import layout, progress
from oodbench.core.errors import UserError
from oodbench.datasets.trial import TrialData
from oodbench.reports import Report
from oodbench.results.records import read_run
from oodbench.results.rules import RuleSettings, candidates, select
from oodbench.training.batches import as_floats
from oodbench.training.evaluation import score
from oodbench.training.models import Classifier
from oodbench.training.runner import Runner
from oodbench.training.swad import Swad
from tests.algorithms.toy import build, toy_hparams
from tests.helpers import SHARED_DATA, TINY, dataset, needs_shared_data, records, run_here, tiny_sweep


def only_run(folder):
    (path,) = folder.glob(f"*/{layout.RESULTS}")
    return read_run(path.parent)


@pytest.mark.parametrize("algorithm", ["Mixup", "GroupDRO+SWAD"])
def test_a_run_stopped_after_every_step_equals_an_undisturbed_one(algorithm, images, tmp_path, monkeypatch):
    hparams = {"resnet_dropout": 0.5, "swad_n_converge": 1}
    sweeps = [
        tiny_sweep(images, tmp_path / name, algorithms=[algorithm], test_envs=[0], hparams=hparams) for name in "ab"
    ]
    run_here(sweeps[0])
    monkeypatch.setattr(progress, "listeners", [lambda _: interruption.request()])
    stops = 0
    while not list(sweeps[1].folder.glob("*/done")):
        interruption._requested.clear()
        try:
            run_here(sweeps[1])
        except interruption.Interrupted:
            stops += 1
    assert stops == 3
    assert records(tmp_path / "b") == records(tmp_path / "a")
    weights = [{path.name: path.read_bytes() for path in sweep.folder.glob("*/*.safetensors")} for sweep in sweeps]
    assert weights[0] == weights[1]


def test_just_the_selectable_checkpoints_are_kept_and_they_score_as_recorded(images, tmp_path):
    run_here(tiny_sweep(images, tmp_path, test_envs=[2], steps=25, checkpoint_freq=1, variation={"delta": 0.0}))
    run = only_run(tmp_path)
    kept = {int(path.stem.removeprefix("step")) for path in run.folder.glob("step*")}
    rules = [
        ("validation", None),
        ("oracle", None),
        *(("variation", r0) for r0 in np.geomspace(1e-3, 1e3, 60).tolist()),
    ]
    picks = {select(candidates(rule, [run], 2, RuleSettings(delta=0.0, r0=r0))).checkpoint.step for rule, r0 in rules}
    assert picks <= kept
    assert len(kept) < 12

    data = TrialData(folder := dataset(images, image_size=16), folder.load(0), 0, 0.2)
    inside = data.split(2).inside
    for step in picks:
        logits = Classifier(layout.checkpoint(run.folder, step))(
            as_floats(torch.from_numpy(data.images(2)[inside]), torch.device("cpu"))
        )
        assert np.mean(logits.argmax(dim=1).cpu().numpy() == data.labels(2)[inside]) == run.checkpoints[step].accuracy(
            2, "in"
        )


def test_a_prediction_that_is_not_a_number_is_wrong(images):
    data = TrialData(folder := dataset(images, image_size=16), folder.load(0), 0, 0.2)
    runner, first_class = Runner(build("ERM", toy_hparams("ERM"))), np.flatnonzero(data.labels(0) == 0)
    for bias, accuracy in [(1e6, 1), (np.nan, 0)]:
        runner.algorithm.classifier.bias.data[0] = bias
        assert score(runner, data, 0, first_class).accuracy == accuracy


def test_training_splits_are_scored_only_when_asked(images, tmp_path):
    for name, asked in [("plain", False), ("asked", True)]:
        run_here(tiny_sweep(images, tmp_path / name, test_envs=[0], steps=1, score_training_splits=asked))
        scored = {key for key in only_run(tmp_path / name).checkpoints[0].values if key.endswith("_in_acc")}
        assert scored == ({"env0_in_acc", "env1_in_acc", "env2_in_acc"} if asked else {"env0_in_acc"})


@pytest.mark.parametrize(
    ("losses", "first", "last", "stops"),
    [
        ([9, 5, 1, 1.1, 1.2, 1.3, 2, 2, 2, 1], 20, 59, True),
        ([9, 1, 1.1, 1.2, 2, 2, 1, 2], 10, 79, False),
        ([9, 8, 7, 6], 30, 39, False),
    ],
    ids=["overfits", "stays low", "still falling"],
)
def test_swad_averages_every_step_of_the_valley(losses, first, last, stops):
    weight = torch.zeros(1)
    swad = Swad([weight], {"swad_n_converge": 3, "swad_n_tolerance": 3, "swad_tolerance_ratio": 0.3})
    for segment, loss in enumerate(losses):
        for step in range(10 * segment, 10 * segment + 10):
            weight.fill_(step**2)
            swad.add_step(step)
        swad.end_segment(loss)
        if swad.state["over"]:
            break
    assert (swad.adopt_average(), swad.state["over"]) == ((first, last), stops)
    assert weight.item() == pytest.approx(np.mean(np.arange(first, last + 1) ** 2), rel=1e-5)


def test_the_train_command_takes_domainbed_s_flags_and_guards_its_folder(images, tmp_path):
    flags = ["--dataset", str(images), "--test_envs", "0", "c", "--steps", "2", "--output_dir", str(tmp_path)]
    flags += ["--hparams", json.dumps(TINY["hparams"]), "--set", "dataset_options.image_size=16", "--trial_seed", "4"]
    assert train.main([*flags, "--seed", "7"]) == 0
    before = (tmp_path / layout.RESULTS).read_text()
    args = json.loads(before.splitlines()[0])["args"]
    assert (args["train_envs"], args["test_envs"], args["trial_seed"], args["seed"]) == ([1], [0, 2], 4, 7)
    assert [cell["test_domain"] for cell in Report(tmp_path, ["validation"]).cells()] == ["a", "c"]
    assert Report(tmp_path).tables()[0].header[1:3] == ["b → a", "b → c"]
    assert train.main([*flags, "--seed", "7"]) == 0
    with pytest.raises(UserError, match="holds another run"):
        train.main([*flags, "--seed", "8"])
    assert (tmp_path / layout.RESULTS).read_text() == before


@needs_shared_data
def test_a_pretrained_resnet_learns_real_pacs(tmp_path):
    hparams = {"backbone": "resnet18.tv_in1k", "pretrained": True, "freeze_bn": True, "batch_size": 8, "lr": 1e-4}
    small = {"dataset_options": {"image_size": 112}, "steps": 21, "first_checkpoint": 20, "checkpoint_freq": 20}
    run_here(tiny_sweep("PACS", tmp_path, data_dir=str(SHARED_DATA), test_envs=["sketch"], hparams=hparams, **small))
    (record,) = only_run(tmp_path).checkpoints
    assert np.mean([record.accuracy(env, "out") for env in range(3)]) > 0.45
