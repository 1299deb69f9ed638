"""A CSV file's columns beyond path, domain and label, and files whose columns have other names."""

import re
import shutil
import tomllib

import numpy as np
import pytest
from PIL import Image

from oodbench.core.errors import UserError
from oodbench.datasets.base import TEST, TRAIN, UNUSED, VALIDATION
from tests.helpers import ROOT, dataset

SIZE = 12


@pytest.fixture
def load(tmp_path):
    """Twelve images, of which the first six are in domain a. Each keyword is a column."""
    for number in range(SIZE):
        Image.new("L", (4, 4), number).save(tmp_path / f"{number:02}.png")

    def loaded(options=None, **columns):
        usual = {"path": [f"{n:02}.png" for n in range(SIZE)], "domain": "aaaaaabbbbbb", "label": "xxxyyy" * 2}
        columns = {name: cells for name, cells in (usual | columns).items() if cells}
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "list.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return dataset(tmp_path / "list.csv", **options or {}).load(0)

    return loaded


@pytest.mark.parametrize("name", ["subject", "patient_id", "PatientID", "Lesion ID", "slide", "case_id"])
def test_a_plainly_named_column_is_the_subject_unless_turned_off(name, load):
    contents = load(**{name: ["7", "7.0", "007", "p1", "P1", "x", *"abcdef"]})
    assert contents.domains[0].bundles.tolist() == [0, 0, 0, 1, 1, -1]
    assert contents.remarks[0].endswith(f"subject = {name}")
    assert load({"columns": {"subject": ""}}, **{name: "1" * SIZE}).fingerprint == load().fingerprint


def test_the_widest_subject_wins_and_a_column_has_one_role(load):
    assert load(lesion_id=range(SIZE), patient="aabbccddeeff").remarks[0].endswith("subject = patient")
    assert load({"columns": {"label": "lesion"}}, label=None, lesion="xxxyyy" * 2).fingerprint == load().fingerprint
    local = load({"columns": {"subject": ["domain", "patient"]}}, patient="112233" * 2)
    assert [domain.bundles.tolist() for domain in local.domains] == [[0, 0, 1, 1, 2, 2], [3, 3, 4, 4, 5, 5]]


def test_the_fingerprint_follows_only_what_decides_a_result(load):
    plain = load().fingerprint
    assert load(subject=range(SIZE), note="z" * SIZE).fingerprint == plain
    for column in ("subject", "group"):
        first, renamed, other = (load(**{column: c}).fingerprint for c in ("aabbcc" * 2, "zzyyxx" * 2, "abbbcc" * 2))
        assert first == renamed
        assert len({plain, first, other}) == 3
    assert len({plain, *(load(split=parts * 6).fingerprint for parts in (["train", "val"], ["val", "train"]))}) == 3


def test_groups_and_blank_optional_cells(load):
    contents = load(group=["old", "young", ""] * 4, subject=["NA", "NA", *range(10)])
    assert (contents.groups, contents.domains[1].groups.tolist()) == (["old", "young"], [0, 1, -1] * 2)
    assert contents.domains[0].bundles is None
    assert "lines 2, 3: the subject is empty" in contents.remarks[1]
    assert [caution.text[:35] for caution in contents.cautions] == [
        "Images without a subject (2 of 12) ",
        "Images without a group (4 of 12) co",
    ]


def test_a_copy_stays_only_in_the_last_stated_part(load, tmp_path):
    shutil.copy(tmp_path / "02.png", tmp_path / "00.png")
    contents = load(split=["Train", "valid", "TEST"] * 4)
    assert contents.domains[0].stated_split.tolist() == [UNUSED, VALIDATION, TEST, TRAIN, VALIDATION, TEST]


def test_numbers_written_two_ways_are_one(load):
    mixed = load(label=["0", "0.0", "0", "1.0", "1", "1.00"] * 2, domain=["1", "1.0"] * 3 + ["2"] * 6)
    assert (mixed.classes, [domain.name for domain in mixed.domains]) == (["0", "1"], ["1", "2"])
    assert mixed.fingerprint == load().fingerprint
    assert load(label=["1.1", "1.10"] * 6).classes == ["1.1", "1.10"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["1", "01", "2"] * 4}, "'1' and '01' are one number"),
        ({"label": ["1", "2", "NA"] * 4}, "lines 4, 7, 10, 13: the label is empty"),
        ({"label": ["1", "2", "3", "4"] * 2 + ["n/a", "#DIV/0!", "1", "2"]}, "lines 10, 11: the label is empty"),
        ({"domain": ["a", "#N/A", "b"] * 4}, "lines 3, 6, 9, 12: the domain is empty"),
        ({"split": ["train", ""] * 6}, "lines 3, 5, 7, 9, 11 and 1 more: the split is empty"),
        ({"split": ["train"] * 11 + ["2"]}, "line 13: the split '2' is not train, val or test"),
        ({"split": ["train", "val"] * 6, "case": "aabcdefghijk"}, "00.png is in train and .*01.png is in val"),
        ({"options": {"columns": {"subject": "patiant"}}, "patient": range(SIZE)}, "did you mean 'patient'"),
        ({"options": {"path_template": "images/x.jpg"}}, "should name a column"),
    ],
)
def test_a_doubtful_column_gets_its_cause(columns, message, load):
    with pytest.raises(UserError, match=message):
        load(**columns)


def write_jpegs(folder, names):
    folder.mkdir()
    for name in names:
        pixels = np.random.default_rng(list(name.encode())).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.jpg")


def options_in_the_manual(file_name):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.DOTALL)
    return next(sweep["dataset_options"] for sweep in map(tomllib.loads, blocks) if sweep["datasets"] == [file_name])


def test_a_file_laid_out_as_ham10000_s(tmp_path):
    names = [f"ISIC_{number:07}" for number in range(8)]
    write_jpegs(tmp_path / "HAM10000_images_part_1", names[:5])
    write_jpegs(tmp_path / "HAM10000_images_part_2", names[5:])
    lines = ["lesion_id,image_id,dx,dx_type,age,sex,localization,dataset"]
    for number, name in enumerate(names):
        dx, source = ("bkl", "mel")[number // 2 % 2], ("rosendahl", "vidir_modern")[number // 4]
        lines.append(f"HAM_{number // 2:07},{name},{dx},histo,{'80.0' * (number > 0)},male,lower extremity,{source}")
    (path := tmp_path / "HAM10000_metadata").write_text("\n".join(lines))
    contents = dataset(path, **options_in_the_manual("HAM10000_metadata.csv")).load(0)
    assert contents.remarks == ["columns: path = image_id, domain = dataset, label = dx, subject = lesion_id"]
    assert [domain.bundles.tolist() for domain in contents.domains] == [[0, 0, 1, 1], [2, 2, 3, 3]]


def test_a_file_laid_out_as_fitzpatrick17k_s(tmp_path):
    names = [f"{number:032x}" for number in range(15)]
    write_jpegs(tmp_path / "images", names[:-1])
    lines = ["md5hash,fitzpatrick_scale,fitzpatrick_centaur,label,nine_partition_label,three_partition_label,qc,url,url_alphanum"]  # fmt: skip  # noqa: E501
    for number, name in enumerate(names):
        lines.append(f"{name},{number % 7 or -1},2,acne,inflammatory,{('benign', 'malignant')[number % 2]},,,")
    (path := tmp_path / "fitzpatrick17k.csv").write_text("\n".join(lines))
    options = options_in_the_manual("fitzpatrick17k.csv")
    with pytest.raises(UserError, match=r"line 16: there is no file .*skip_incomplete"):
        dataset(path, **options | {"skip_incomplete": False}).load(0)
    contents = dataset(path, **options).load(0)
    assert [domain.name for domain in contents.domains] == ["-1", *"123456"]
    assert contents.classes == ["benign", "malignant"]
    assert [caution.text for caution in contents.cautions] == ["1 of the file's 15 rows were left out as incomplete"]
