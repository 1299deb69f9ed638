"""Folders of `path label` lists, as CDAN, Dassl, JiGen and DomainNet have them."""

import pytest

from oodbench.core.errors import UserError
from oodbench.datasets.base import TEST, TRAIN, VALIDATION
from tests.helpers import dataset, write_images


@pytest.fixture
def root(tmp_path):
    (tmp_path / "lists").mkdir()
    return write_images(tmp_path / "images", ("art", "Real World"), ("cat", "hot dog"), count=3)


def write_lists(root, endings, prefix="", first_label=0, end="\n"):
    """`endings` maps the end of each list's name to the rows that it holds."""
    for folder in root.iterdir():
        paths = sorted(folder.glob("*/*"))
        lines = [f"{prefix}{p.relative_to(root)} {first_label + (p.parent.name != 'cat')}{end}" for p in paths]
        for ending, rows in endings.items():
            (root.parent / "lists" / f"{folder.name}{ending}.txt").write_bytes("".join(lines[rows]).encode())
    return root.parent / "lists"


ALL, EVEN, ODD = slice(None), slice(0, None, 2), slice(1, None, 2)


@pytest.mark.parametrize(
    ("endings", "style"),
    [
        ({"": ALL}, {}),
        ({"_list": slice(None, None, -1)}, {"first_label": 1, "end": " \r\n\r\n"}),
        ({"": ALL}, {"prefix": ".\\images\\"}),
        ({"_train": ALL, "_test": ALL}, {}),
    ],
)
def test_whole_lists_equal_the_folder(endings, style, root):
    folder = write_lists(root, endings, **style)
    (folder / "classes.txt").write_text("cat 0\nhot dog 1\n")
    listed, expected = dataset(folder).load(0), dataset(root).load(0)
    assert (listed.classes, listed.fingerprint) == (["cat", "hot dog"], expected.fingerprint)


@pytest.mark.parametrize(
    ("endings", "parts"),
    [
        ({"_train": EVEN, "_test": ODD}, [TRAIN, TEST]),
        ({"_train_kfold": EVEN, "_crossval_kfold": ODD, "_test_kfold": ALL}, [TRAIN, VALIDATION]),
        ({"": ALL, "_val": ODD}, [TRAIN, VALIDATION]),
    ],
)
def test_lists_state_a_split(endings, parts, root):
    domains = dataset(write_lists(root, endings)).load(0).domains
    assert [(one.name, one.stated_split.tolist()) for one in domains] == [("art", parts * 3), ("Real World", parts * 3)]


def test_paths_from_another_machine(root):
    folder = write_lists(root, {"": ALL}, prefix="/home/else/data/")
    with pytest.raises(UserError, match=r"art\.txt, line 1: .*replace_prefix"):
        dataset(folder).load(0)
    moved = dataset(folder, replace_prefix={"/home/else/data": str(root)})
    assert moved.load(0).fingerprint == dataset(root).load(0).fingerprint


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(" 1\n", " 2\n").replace(" 0\n", " 1\n").encode(), "cat has the label 0, but 1 in"),
        (lambda text: f"{text}art/cat/000.png 0\n".encode(), "line 7: art/cat/000.png is already in .* line 1"),
        (lambda text: f"{text}art/cat/gone.png 0\n".encode(), "line 7: there is no file"),
        (lambda text: f"{text}art/cat/bare.png\n".encode(), "line 7: .* a space and a label"),
        (lambda text: text.encode("utf-16"), "art.txt is not UTF-8"),
    ],
)
def test_a_doubtful_list_gets_its_cause(spoil, message, root):
    path = write_lists(root, {"": ALL}) / "art.txt"
    path.write_bytes(spoil(path.read_text()))
    with pytest.raises(UserError, match=message):
        dataset(path.parent).load(0)
