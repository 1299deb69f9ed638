"""A CSV file whose split column goes by domain needs no roles in the sweep."""

import pytest

from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.reports import Report
from tests.helpers import run_here, tiny_sweep, write_images

PARTS = {"a": "train", "b": "train", "c": "val", "d": "test", "e": "test"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = write_images(tmp_path_factory.mktemp("hospitals"), PARTS, count=5)
    rows = [f"{p},{p.parts[-3]},{p.parts[-2]},{PARTS[p.parts[-3]]}\n" for p in root.glob("*/*/*")]
    (root / "scans.csv").write_text("path,domain,label,split\n" + "".join(rows))
    return root / "scans.csv"


@pytest.mark.parametrize(
    ("values", "holdouts", "validating", "noted"),
    [
        ({}, [([0, 1], [3, 4])], [2], ""),
        ({"test_envs": ["d"]}, [([0, 1], [3])], [2], ""),
        ({"validation_envs": ["b"]}, [([0], [3, 4])], [1], ""),
        ({"split": "single_source"}, [([0], [3, 4]), ([1], [3, 4])], [2], ""),
        ({"split": "all"}, [([0, 1, 2, 3, 4], [])], [], ""),
        ({"split": "fixed", "train_envs": ["a", "c"]}, [([0, 2], [3, 4])], [], "c"),
        ({"test_envs": ["a"]}, [([1, 3, 4], [0])], [2], "d, e"),
    ],
)
def test_the_file_s_roles_are_defaults(values, holdouts, validating, noted, source, tmp_path):
    plan = DatasetPlan(tiny_sweep(source, tmp_path, **values), str(source), read_data=True)
    protocol = plan.protocol({})
    assert ([holdout[:2] for holdout in plan.holdouts], protocol.validation_envs) == (holdouts, validating)
    expected = [f"The sweep trains on {noted}, where no image is marked train"] * bool(noted)
    assert [caution.text for caution in protocol.cautions] == expected


def test_such_a_file_runs(source, tmp_path):
    run_here(tiny_sweep(source, tmp_path, steps=1, selection=["validation_domain"]))
    cells = Report(tmp_path, ["validation_domain"]).cells()
    assert [cell["test_domain"] for cell in cells if cell["mean"] is not None] == ["d", "e"]
