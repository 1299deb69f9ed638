"""`wilds_answers.json` is what the wilds package (2.0.0) and DomainBed read from the folders of `write_wilds`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from oodbench.core.errors import UserError
from oodbench.datasets.trial import TrialData
from oodbench.jobs.planner import plan_sweep
from oodbench.reports import Report
from oodbench.results.metrics import METRICS, Predictions
from tests.datasets.builtin.stand_ins import guesses, write_wilds
from tests.helpers import dataset, run_here, tiny_sweep

ANSWERS = json.loads(Path(__file__).with_name("wilds_answers.json").read_text())
OFFICIAL = ["Camelyon17", "FMoW", "iWildCam", "Waterbirds"]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_wilds(tmp_path_factory.mktemp("wilds"))


def rows(domain, images):
    return [int(domain.read(image)[0, 0, 0]) for image in images]


def trial(name, data_dir, **options):
    opened = dataset(name, data_dir, **options)
    return TrialData(opened, opened.load(0), trial_seed=0, holdout_fraction=0.2)


@pytest.mark.parametrize("training_domains", ["apart", "pooled"])
@pytest.mark.parametrize("name", OFFICIAL[:3])
def test_training_and_held_out_images_are_those_of_wilds(name, training_domains, data_dir):
    data = trial(name, data_dir, training_domains=training_domains)
    for side, split in enumerate(["train", "id_val"]):
        found = []
        for env, domain in enumerate(data.contents.domains[:-2]):
            images, source = data.split(env)[side], domain.name.split("_")[-1]
            found += [
                (row, label, source) for row, label in zip(rows(domain, images), domain.labels[images], strict=True)
            ]
        answer = ANSWERS[name][split]
        sources = map(str, answer["sources"]) if training_domains == "apart" else ["train"] * len(answer["rows"])
        assert sorted(found) == list(zip(answer["rows"], answer["labels"], sources, strict=True))


def test_waterbirds_trains_and_validates_within_its_training_images(data_dir):
    data = trial("Waterbirds", data_dir)
    assert data.dataset.domain_names == ["train", "val", "test"]
    images, domain = np.sort(np.concatenate(data.split(0))), data.contents.domains[0]
    assert {"rows": rows(domain, images), "labels": domain.labels[images].tolist()} == ANSWERS["Waterbirds"]["train"]
    apart = trial("Waterbirds", data_dir, training_domains="apart").contents
    assert [{apart.groups[group] for group in domain.groups} for domain in apart.domains[:4]] == [
        {name} for name in apart.groups
    ]
    assert any("ERM included" in caution.text for caution in apart.cautions)


@pytest.mark.parametrize("name", OFFICIAL)
def test_validation_and_test_scores_are_those_of_wilds(name, data_dir):
    data = trial(name, data_dir)
    opened, n_classes = data.dataset, len(data.contents.classes)
    validation, test = map(opened.domain_index, (opened.validation_domain, opened.test_domain))
    for split, env, images in [
        ("val", validation, data.validation_images(validation)),
        ("test", test, data.test_split(test).inside),
    ]:
        domain, images = data.contents.domains[env], np.sort(images)
        numbers, labels = rows(domain, images), domain.labels[images]
        logits = np.eye(n_classes)[guesses(numbers, labels, n_classes)]
        groups = None if domain.groups is None else domain.groups[images]
        score = METRICS[opened.metric](Predictions.of(logits, labels, images, groups))
        assert {"rows": numbers, "labels": labels.tolist(), "score": round(score, 6)} == ANSWERS[name][split]


def test_fmow_s_worst_region_is_never_other(data_dir):
    contents = dataset("FMoW", data_dir).load(0)
    assert list(contents.groups) == ["Africa", "Americas", "Asia", "Europe", "Oceania"]
    assert {group for domain in contents.domains for group in domain.groups} == {-1, 0, 1, 2, 3, 4}


def test_iwildcam_names_its_species_and_a_partial_copy(data_dir):
    contents = dataset("iWildCam", data_dir).load(0)
    assert list(contents.classes) == ["empty", "tayassu pecari", "dasyprocta punctata", "puma concolor"]
    size = len(ANSWERS["iWildCam"]["test"]["rows"])
    assert f"WILDS's test split has {size} images, not the published 42,791" in contents.differences


@pytest.mark.parametrize("name", ["WILDSCamelyon", "WILDSFMoW"])
def test_domainbed_s_versions_have_its_domains_in_its_order(name, data_dir):
    domains = dataset(name, data_dir).load(0).domains
    found = [(d.name, {"rows": rows(d, range(len(d))), "labels": d.labels.tolist()}) for d in domains]
    assert found == list(ANSWERS[name].items())
    assert all(domain.stated_split is None for domain in domains)


@pytest.mark.parametrize("name", OFFICIAL)
def test_a_sweep_fills_its_table(name, data_dir, tmp_path):
    sweep = tiny_sweep(name, tmp_path, data_dir=str(data_dir), steps=2, selection=["validation", "validation_domain"])
    run_here(sweep)
    table = Report(tmp_path).frame()
    assert set(table.selection) == {"validation", "validation_domain"}
    assert set(table.metric) == {dataset(name, data_dir).metric}
    assert table["mean"].between(0, 100).all()


@pytest.mark.parametrize("name", [*OFFICIAL, "WILDSCamelyon", "WILDSFMoW", "SpawriousO2O_easy", "Digits", "NICOpp"])
def test_a_dry_run_needs_no_data(name, tmp_path):
    options = {"training_domains": "pooled"} if name == "iWildCam" else {}
    assert plan_sweep(tiny_sweep(name, tmp_path, dataset_options=options), read_data=False).jobs


def test_a_damaged_copy_is_named(data_dir, tmp_path):
    with pytest.raises(UserError, match=r"expected waterbirds_v1\.0/metadata\.csv"):
        dataset("Waterbirds", tmp_path).load(0)
    folder = shutil.copytree(data_dir / "waterbirds_v1.0", tmp_path / "waterbird_complete95_forest2water2")
    (folder / "000.Species/7.jpg").unlink()
    with pytest.raises(UserError, match=r"000\.Species/7\.jpg"):
        dataset("Waterbirds", tmp_path).load(0)
    (folder / "metadata.csv").write_text("img_filename,y,split\n")
    with pytest.raises(UserError, match=r"cannot read .*metadata\.csv.*place"):
        dataset("Waterbirds", tmp_path).load(0)
