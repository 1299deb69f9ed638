"""DSI within a sweep: what is shared, what is recorded, and what the test domain may influence."""

import csv
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from oodbench import predict
from oodbench.compute import interruption
from oodbench.core import layout, progress
from oodbench.core.errors import UserError
from oodbench.diffusion.sampling import Translator
from oodbench.dsi import DSI, cached_translators, selected
from oodbench.dsi.logit_blocks import LogitBlock
from oodbench.dsi.scoring import explore
from oodbench.jobs import read_sweep
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from tests.helpers import TINY_DDPM, records, run_here, stamps, tiny_sweep, write_images

CHOICES = {"threshold": [0.0, 0.55, 1.0], "members": [["original", "sources"], ["sources"]]}
VARIANTS = {
    "exact": {"denoiser": {"kind": "exact"}, "start_times": [0.1, 0.5], "choose": CHOICES},
    "ddpm": {
        "denoiser": TINY_DDPM,
        "groups": "pooled",
        "start_times": [0.2],
        "sampler": {"steps": 2},
        "choose": CHOICES,
    },
}


def dsi_sweep(images, output, **overrides):
    values = {"test_envs": ["c"], "n_hparams": 2, "selection": ["validation", "variation", "oracle"], "dsi": VARIANTS}
    return tiny_sweep(images, output, **{**values, "variation": {"delta": 0.0}, **overrides})


def results(folder):
    found = defaultdict(dict)
    for group in Report(folder).collection.groups:
        for variant, results in group.posthoc.items():
            found[group.label, variant] |= {a.rules[0]: [tried.as_json() for tried in a.tried] for a in results}
    return found


def job_of(folder, variant):
    return Report(folder).collection.groups[0].applied("validation", variant)[0].folder


@pytest.fixture(scope="module")
def finished(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_here(dsi_sweep(images, folder))
    return folder


@pytest.fixture
def transfers(monkeypatch):
    """The number of images that each call moves."""
    counts, transfer = [], Translator.transfer
    monkeypatch.setattr(
        Translator, "transfer", lambda self, images, time: counts.append(len(images)) or transfer(self, images, time)
    )
    return counts


def test_the_test_domain_changes_no_weight_variation_or_choice(finished, images, tmp_path):
    other = shutil.copytree(images, tmp_path / "data/toy")
    shutil.rmtree(other / "c")
    write_images(other, ["c"], ["dog", "cat"], count=13, side=40, seed=5)
    run_here(dsi_sweep(other, tmp_path / "out"))

    def untouched_by_the_test_domain(folder):
        weights = [
            load_file(path)
            for path in folder.glob("**/*.safetensors")
            if not path.relative_to(folder).parts[0].startswith("transfer") and path.stem != "predictions"
        ]
        figures = {
            run: [{k: v for k, v in line.items() if "env2" not in k} for line in lines]
            for run, lines in records(folder).items()
        }
        cells = Report(folder, ["validation", "variation"]).cells(with_winners=True)
        picks = [
            (t["hparams"], t["step"], t["dsi"] and (t["dsi"]["setting"], t["dsi"]["validation"]))
            for cell in cells
            for t in cell["trials"]
        ]
        assert len(picks) == 6
        assert len(weights) > 6
        return (
            sorted([tensor.numpy().tobytes() for _, tensor in sorted(file.items())] for file in weights),
            figures,
            picks,
        )

    assert untouched_by_the_test_domain(tmp_path / "out") == untouched_by_the_test_domain(finished)
    assert records(tmp_path / "out") != records(finished)


def test_k_0_scores_what_training_recorded(finished):
    for cell in Report(finished).cells():
        if not cell["dsi"]:
            for variant in VARIANTS:
                untouched = results(finished)["ERM", variant][cell["selection"]][0]
                assert untouched["setting"]["threshold"] == untouched["test"]["denoiser_calls"] == 0
                assert 100 * untouched["test"]["accuracy"] == pytest.approx(cell["mean"])


def test_k_0_alone_loads_no_denoiser(images, tmp_path, monkeypatch):
    monkeypatch.setattr(selected, "load_denoisers", None)
    run_here(dsi_sweep(images, tmp_path, n_hparams=1, dsi={"off": {"denoiser": {"kind": "exact"}, "threshold": 0}}))
    assert len({cell["mean"] for cell in Report(tmp_path, ["oracle"]).cells()}) == 1
    assert not (tmp_path / layout.TRANSFER_CACHE).exists()


def test_each_rule_tunes_on_its_own_data(finished):
    for cell in Report(finished).cells(with_winners=True):
        if cell["dsi"]:
            part = "test_out" if cell["selection"] == "oracle" else "validation"
            tried = results(finished)["ERM", cell["dsi"]][cell["selection"]]
            assert cell["trials"][0]["dsi"][part]["accuracy"] == max(result[part]["accuracy"] for result in tried)


def test_adding_an_algorithm_fits_no_model_and_repeats_no_transfer(finished, images, tmp_path, transfers):
    folder = shutil.copytree(finished, tmp_path / "moved")
    before = (
        stamps(folder, "diffusion/**/*.safetensors")
        | stamps(folder, "*/results.jsonl")
        | stamps(folder, "dsi/*/dsi.json")
    )
    # Only k = 1 needs every image, so let the new classifier find all that it could ask for.
    full = {name: {**variant, "exhaustive": True} for name, variant in VARIANTS.items()}
    run_here(dsi_sweep(images, folder, dsi=full))
    transfers.clear()
    run_here(dsi_sweep(images, folder, dsi=full, algorithms=["ERM", "CORAL"]))
    assert transfers == []
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(list(folder.glob("diffusion/*"))) == 3
    assert [cell["n"] for cell in Report(folder).cells()] == [1] * 18


def test_leave_one_out_fits_one_model_per_domain_and_trial():
    variants = {"one": {"denoiser": {"kind": "ddpm"}}, "same model": {"denoiser": {"kind": "ddpm"}, "threshold": 0.5}}
    plan = plan_sweep(
        read_sweep(datasets=["PACS"], algorithms=["ERM", "IRM"], n_hparams=1, dsi=variants), read_data=False
    )
    assert sum(job.stage == "diffusion" for job in plan.jobs) == 4 * 3


def test_groups_leave_the_test_domain_out():
    variant = {"denoiser": {"kind": "ddpm"}, "groups": [["A", "photo"]]}
    plan = plan_sweep(
        read_sweep(datasets=["PACS"], test_envs=["A", "C"], n_trials=1, dsi={"grouped": variant}), read_data=False
    )
    assert sorted(job.spec["envs"] for job in plan.jobs if job.stage == "diffusion") == [[0, 2], [1], [2], [3]]


def test_shards_and_interruptions_change_no_result(finished, images, tmp_path, monkeypatch, transfers):
    monkeypatch.setattr(cached_translators, "BLOCK_SIZE", 8)
    reports = iter(range(1, 10**6))
    monkeypatch.setattr(progress, "listeners", [lambda _: next(reports) % 7 or interruption.request()])
    sweep, stops = (
        dsi_sweep(images, tmp_path, dsi={name: {**variant, "shards": 3} for name, variant in VARIANTS.items()}),
        0,
    )
    while len(list(tmp_path.glob("dsi/*/done"))) < 6:
        interruption._requested.clear()
        try:
            run_here(sweep)
        except interruption.Interrupted:
            stops += 1
    assert stops >= 2
    assert max(transfers) <= 8
    assert sum(transfers) == sum(
        len(load_file(path)["rows"]) for path in tmp_path.glob("transfer_cache/*/*.safetensors")
    )
    assert results(tmp_path) == results(finished)


def test_records_agree_with_the_class_on_the_same_pictures(finished, images):
    (cell,) = (c for c in Report(finished, ["validation"]).cells(with_winners=True) if c["dsi"] == "exact")
    dsi = DSI.from_sweep(finished, dsi="exact")
    assert dsi.setting.model_dump() == cell["trials"][0]["dsi"]["setting"]
    block = LogitBlock.load(next(finished.glob("transfer/*/test-2-0.safetensors")))
    paths = np.array(sorted(images.glob("c/*/*")))[block.indices]
    pictures = torch.stack([torch.tensor(np.array(Image.open(path))) for path in paths]).permute(0, 3, 1, 2) / 255
    before = dsi.classifier(pictures).argmax(dim=1).cpu() == block.labels

    for recorded in results(finished)["ERM", "exact"]["validation"]:
        prediction = DSI(dsi.classifier, dsi.translators, **recorded["setting"])(pictures)
        after, test = prediction.labels == block.labels, recorded["test"]
        assert test["accuracy"] == pytest.approx(after.double().mean().item())
        assert test["level_shares"] == pytest.approx((prediction.levels.bincount(minlength=3) / len(after)).tolist())
        visited = prediction.levels.clamp(max=1 if recorded["setting"]["threshold"] == 1 else 2)
        assert test["denoiser_calls"] == pytest.approx(visited.double().mean().item() * 2 * 4)
        for label in range(2):
            for ratio, rows in [("preservation", before), ("correction", ~before)]:
                own = after[rows & (block.labels == label)].double()
                assert test[ratio][label] == (pytest.approx(own.mean().item()) if len(own) else None)


def test_other_settings_are_scored_from_stored_logits(finished, transfers):
    job = job_of(finished, "exact")
    recorded = results(finished)["ERM", "exact"]["validation"][-1]
    assert explore(job, **recorded["setting"]) == {k: v for k, v in recorded["test"].items() if k != "metrics"}
    assert explore(job, threshold=1.0, members=["original", "b"])["denoiser_calls"] == 4
    assert transfers == []
    with pytest.raises(UserError, match="exhaustive = true"):
        explore(job, threshold=1.0, start_times=[0.3])


def test_predict_labels_a_folder_and_saves_its_transfers(images, tmp_path, capsys):
    variant = {"denoiser": {"kind": "exact"}, "threshold": 1.0}
    run_here(
        tiny_sweep(images, tmp_path / "sweep", test_envs=[1, 2], steps=80, checkpoint_freq=80, dsi={"exact": variant})
    )
    pictures = write_images(tmp_path / "pictures", ["=new"], count=5, seed=3)
    flags = ["--input_dir", str(tmp_path / "sweep"), "--images", str(pictures)]
    with pytest.raises(UserError, match=r"give the test_domain \(b, c\)$"):
        predict.main(flags)
    predict.main([*flags, "--test_domain", "c"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert rows[0]["path"] == "'=new/cat/000.png"
    assert {row["level"] for row in rows} == {"0"}
    assert np.mean([row["label"] in row["path"] for row in rows]) >= 0.7

    predict.main([*flags, "--test_env", "2", "--dsi", "exact", "--output_dir", str(tmp_path / "out")])
    assert len((tmp_path / "out/predictions.csv").read_text().splitlines()) == 11
    training = np.stack([Image.open(path) for path in images.glob("a/*/*")]).astype(int)
    saved = sorted(tmp_path.glob("out/transferred/a/=new/*/*"))
    assert len(saved) == 10
    assert np.abs(training - np.array(Image.open(saved[0]))).mean(axis=(1, 2, 3)).min() < 1
    with pytest.raises(UserError, match="not empty"):
        predict.main([*flags, "--output_dir", str(tmp_path / "out")])


def test_any_torch_classifier_labels_a_folder(images):
    frame = DSI(lambda batch: batch.mean(dim=(2, 3))[:, :2], classes=["red", "green"], image_size=16).predict_folder(
        images / "a/dog"
    )
    means = [np.array(Image.open(images / "a/dog" / path)).mean(axis=(0, 1)) for path in frame["path"]]
    assert frame["label"].tolist() == ["red" if mean[0] > mean[1] else "green" for mean in means]
