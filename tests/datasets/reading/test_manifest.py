import unicodedata

import pytest

from oodbench.core.errors import UserError
from tests.helpers import dataset, write_images


@pytest.fixture
def rows(tmp_path):
    root = write_images(tmp_path / "img", ("día", "night, rain"), count=3)
    return [
        (str(path.relative_to(tmp_path)), path.parents[1].name, path.parent.name) for path in sorted(root.glob("*/*/*"))
    ]


def written(rows, delimiter=",", header=("path", "domain", "label"), end="\n"):
    return "".join(
        delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) + end for row in [header, *rows]
    )


SAVES = {
    "clean": written,
    "Excel's UTF-8": lambda rows: "\ufeff" + written(rows, end="\r\n"),
    "semicolons": lambda rows: written(rows, ";"),
    "tabs": lambda rows: written(rows, "\t"),
    "title and empty rows": lambda rows: "sep=,\nMy data,,\n,,\n" + written(rows) + ",,\n\n",
    "other order and columns": lambda rows: written(
        [(c, "x", a, b) for a, b, c in rows[::-1]], header=(" Label", "note", "PATH", "Domain ")
    ),
    "decomposed accents": lambda rows: unicodedata.normalize("NFD", written(rows)),
    "backslashes": lambda rows: written(rows).replace("/", "\\"),
}


@pytest.mark.parametrize("save", SAVES)
def test_a_saved_file_equals_the_folder(save, rows, tmp_path):
    (tmp_path / "list.csv").write_bytes(SAVES[save](rows).encode())
    listed, folder = dataset(tmp_path / "list.csv"), dataset(tmp_path / "img")
    assert listed.domain_names == folder.domain_names == ["día", "night, rain"]
    assert (listed.load(0).classes, listed.load(0).fingerprint) == (["cat", "dog"], folder.load(0).fingerprint)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda rows: written(rows).encode("cp1252"), "not UTF-8"),
        (lambda rows: written(rows).encode("utf-16"), "not UTF-8"),
        (lambda rows: written(rows, header=("file", "domain", "label")).encode(), "needs a header row"),
        (lambda rows: written(rows).replace('"', "").encode(), "line 8: more cells than columns"),
        (
            lambda rows: written(
                [(*rows[0], '"blurred'), *rows[1:6]], header=("path", "domain", "label", "note")
            ).encode(),
            "line 2: its quotes",
        ),
        (lambda rows: written([*rows, rows[0]]).encode(), "line 14: .* is already on line 2"),
        (lambda rows: written([("gone.png", "día", "cat"), *rows]).encode(), "line 2: there is no file"),
        (lambda rows: written([(*rows[0][:2], ""), *rows[1:]]).encode(), "line 2: the label is empty"),
        (lambda rows: written([(*rows[0][:2], "Cat"), *rows[1:]]).encode(), "differ only in spelling"),
        (lambda rows: written([(*rows[0][:2], "ｃａｔ."), *rows[1:]]).encode(), "differ only in spelling"),
        (lambda rows: written([(*rows[0][:2], "cat\tx"), *rows[1:]]).encode(), "line 2: .* control character"),
    ],
)
def test_a_doubtful_file_gets_its_cause(save, message, rows, tmp_path):
    (tmp_path / "list.csv").write_bytes(save(rows))
    with pytest.raises(UserError, match=message):
        dataset(tmp_path / "list.csv").load(0)
