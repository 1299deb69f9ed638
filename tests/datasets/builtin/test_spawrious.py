"""`spawrious_answers.json` has the folder, label and count of each run of images that DomainBed reads."""

import json
import os
from itertools import groupby
from pathlib import Path

import pytest
from PIL import Image

from oodbench.core.errors import UserError
from tests.datasets.builtin.stand_ins import write_spawrious
from tests.helpers import dataset

ANSWERS = json.loads(Path(__file__).with_name("spawrious_answers.json").read_text())


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return write_spawrious(tmp_path_factory.mktemp("dogs"), 3168, lambda path, _: path.touch())


@pytest.mark.parametrize("name", ANSWERS)
def test_the_domains_are_domainbed_s(name, full_size):
    opened, found = dataset(name, full_size), {}
    listings = opened.listings()
    for domain, listing in listings.items():
        folders = (os.path.dirname(path).split("spawrious224/")[1] for path in listing.paths)
        runs = groupby(zip(folders, listing.labels, strict=True))
        found[domain] = [f"{folder} {label} {len(list(run))}" for (folder, label), run in runs]
    assert list(found.items()) == list(ANSWERS[name].items())
    assert tuple(len(listing.paths) for listing in listings.values()) == opened.expected_sizes


def test_partial_copies(tmp_path):
    write_spawrious(tmp_path, 2, lambda path, number: Image.new("L", (8, 8), number).save(path))
    contents = dataset("SpawriousM2M_hard", tmp_path / "spawrious224").load(0)
    assert "Test has 16 images, not the published 25,344" in contents.differences
    (tmp_path / "spawrious224/0/snow/corgi").unlink()
    with pytest.raises(UserError, match=r"no images in .*0/snow/corgi"):
        dataset("SpawriousM2M_hard", tmp_path).load(0)
