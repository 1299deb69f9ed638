"""What planning says about a dataset, and what it refuses."""

import json
import shutil

import pytest

from oodbench.core.errors import UserError
from oodbench.datasets.builtin.published import PACS
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from tests.helpers import dataset, tiny_sweep, write_images


def protocol(source, tmp_path, **values):
    return DatasetPlan(tiny_sweep(source, tmp_path / "out", **values), str(source), read_data=True).protocol({})


def notes(planned, train_envs, target):
    return [caution.text for caution in planned.cautions if caution.concerns(train_envs, target)]


def test_test_images_that_are_in_training_concern_only_those_cells(tmp_path):
    root = write_images(tmp_path / "data")
    for number in range(3):
        shutil.copy(root / f"c/cat/00{number}.png", root / f"a/cat/extra{number}.png")
    planned = protocol(root, tmp_path)
    assert notes(planned, [0, 1], 2) == ["3 of the 24 images of c are identical to images of the training domains"]
    assert notes(planned, [0, 2], 1) == []
    planned = protocol(root, tmp_path, split="single_source")
    assert (len(notes(planned, [0], 2)), notes(planned, [1], 2)) == (1, [])
    planned = protocol(root, tmp_path, test_envs=["b"], validation_envs=["c"])
    assert "3 of the 24 images of c" in notes(planned, [0], 1)[0]


def test_unseen_classes_depend_on_the_training_domains(tmp_path):
    root = write_images(tmp_path / "data")
    write_images(root, ["b", "c"], ["owl"], count=6, seed=1)
    planned = protocol(root, tmp_path, split="single_source")
    assert notes(planned, [0], 2) == ["6 of the 30 images of c are of classes that training never saw (owl)"]
    assert notes(planned, [1], 2) == protocol(root, tmp_path).cautions == []


def test_a_test_domain_with_other_class_names_is_refused(tmp_path):
    root = write_images(tmp_path / "data")
    write_images(root, ["d"], ["gato", "perro"], seed=1)
    for values in ({}, {"split": "fixed", "test_envs": ["c", "d"]}):
        with pytest.raises(UserError, match=r"d has no class in common .* gato, perro, and they have cat, dog"):
            protocol(root, tmp_path, **values)
    assert protocol(root, tmp_path, test_envs=["a"]).cautions == []


def test_many_tiny_domains_plan_with_few_cautions(tmp_path):
    root = write_images(tmp_path / "data", ["big"])
    write_images(root, [f"camera{number}" for number in range(40)], ["cat"], count=1, seed=1)
    write_images(root, ["rare"], ["owl"], count=1, seed=2)
    with pytest.raises(UserError, match=r"without big has nothing to validate on: camera0 has 1 image"):
        protocol(root, tmp_path, test_envs=["big"])
    for number in range(10):
        shutil.copy(root / f"big/cat/00{number}.png", root / f"camera{number}/cat/copy.png")
    planned = protocol(root, tmp_path, split="fixed", test_envs=["rare", *(f"camera{n}" for n in range(20))])
    assert len(json.dumps([caution.model_dump() for caution in planned.cautions])) < 500
    assert "In 10 of the held-out domains some images are identical" in planned.cautions[-1].text


def test_a_subject_that_spans_domains_and_an_oracle_without_images(tmp_path):
    paths = sorted(write_images(tmp_path / "data").glob("*/*/*"))
    lines = ["path,domain,label,Patient ID,split"]
    for number, path in enumerate(paths):
        name = path.parents[1].name
        lines.append(f"{path},{name},{path.parent.name},{number % 70},{'test' if name == 'c' else 'train'}")
    (source := tmp_path / "scans.csv").write_text("\n".join(lines))
    planned = protocol(source, tmp_path, test_envs=["c"])
    assert notes(planned, [0, 1], 2) == ["2 of the 24 images of c share a subject with the training domains"]
    with pytest.raises(UserError, match="the oracle has nothing to read in c"):
        protocol(source, tmp_path, test_envs=["c"], selection=["oracle"])


def test_a_published_dataset_keeps_its_split_and_counts_the_copies_across_it(tmp_path, monkeypatch):
    root = write_images(tmp_path / "PACS", list(PACS.counts), count=10)
    for path in root.glob("photo/*/00[1-9].png"):
        shutil.copy(path.with_name("000.png"), path)
    partial = protocol(root, tmp_path)
    assert "photo has 20 images, not the published 1,670" in partial.differences
    assert partial.cautions == []
    monkeypatch.setattr(PACS, "counts", dict.fromkeys(PACS.counts, 20))
    monkeypatch.setattr(PACS, "n_classes", 2)
    by_name, by_path = protocol("PACS", tmp_path, data_dir=str(tmp_path)), protocol(root, tmp_path)
    assert (by_name.data, by_name.cautions, []) == (by_path.data, by_path.cautions, by_path.differences)
    assert by_name.data != partial.data
    assert "4 of 16 held-out images are identical to one on the other side" in by_name.cautions[0].text
    shutil.rmtree(root / "sketch")
    assert dataset(root).load(0).differences == ["sketch is missing"]


def test_pictures_of_other_kinds_are_not_dropped_in_silence(tmp_path):
    root = write_images(tmp_path / "data")
    (root / "a/cat/phone.HEIC").touch()
    assert notes(protocol(root, tmp_path), [0, 1], 2) == ["Left out: 1 picture of other kinds (.heic)"]
