"""The manual's lists are complete, its links work, and its published tables follow from their records."""

import re

import pytest

from oodbench.algorithms import ALGORITHMS
from oodbench.datasets import DATASETS
from oodbench.jobs import Sweep
from oodbench.reports import Report
from tests.algorithms.toy import BUILT_IN
from tests.docs.manual import PAGES, blocks
from tests.helpers import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_algorithm_hyperparameter_dataset_and_key_is_listed():
    for name in BUILT_IN:
        (row,) = (line for line in page("algorithms.md").splitlines() if re.match(rf"\|[^|]*\b{name}\b", line))
        assert all(f"`{key}`" in row or (name == "IB_IRM" and "irm" in key) for key in ALGORITHMS[name].space), name
    built_in = [name for name in DATASETS if not name.startswith("CdSprites")]
    assert [name for name in built_in if f"`{name}`" not in page("built-in-datasets.md")] == []
    assert [key for key in Sweep.model_fields if not re.search(rf"[`\[]{key}\b", page("sweeps.md"))] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for link, file, anchor in re.findall(r"\]\((?!http)(([^)#]*)#?([^)]*))\)", path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link


def test_no_block_is_in_a_language_that_the_tests_pass_over():
    assert {language for language, _ in blocks(r"(\w*)")} <= {"", "csv", "python", "sh", "toml"}


@pytest.mark.parametrize("folder", sorted(ROOT.glob("results/published/*")), ids=lambda folder: folder.name)
def test_the_published_tables_follow_from_the_published_records(folder):
    assert Report(folder).render("markdown", with_details=True) == (folder / "tables.md").read_text()
