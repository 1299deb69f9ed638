"""Every common way of having a dataset on disk gives what a clean copy gives."""

import os
import shutil
import unicodedata

import pytest

from oodbench.core.errors import UserError
from oodbench.reports import Report
from tests.helpers import dataset, records, run_here, tiny_sweep, write_images

DOMAINS = ("Art", "Clipart", "Product", "Real World")
CLASSES = ("Alarm_Clock", "TV", "Table")


def office_home(data_dir):
    return write_images(data_dir / "office_home", DOMAINS, CLASSES, count=4)


def rename_all(root, pattern, change):
    for path in sorted(root.glob(pattern)):
        path.rename(path.with_name(change(path.name)))


def nest(root):
    root.rename(root.with_name("inner"))
    root.mkdir()
    root.with_name("inner").rename(root / "OfficeHomeDataset_10072016")


def link_classes(root):
    for number, folder in enumerate(sorted(root.glob("*/*"))):
        folder.symlink_to(folder.rename(root.parent / f".elsewhere{number}"))


def litter(root):
    shutil.copytree(root / "Art", root.parent / "copy")
    (root.parent / "copy").rename(root / "__MACOSX")
    for folder in [root, *root.glob("[A-Z]*"), *root.glob("[A-Z]*/*")]:
        for name in ("._000.png", ".DS_Store", "Thumbs.db"):
            (folder / name).write_bytes(b"\0\5\26\7")
    for folder in ("image_list", "Art/raw", ".ipynb_checkpoints"):
        (root / folder).mkdir()
    for name in ("image_list/Art.txt", "ImageInfo.csv", "Art/TV/notes.txt"):
        (root / name).write_text("not an image")


def split_like_dassl(root):
    for number, path in enumerate(sorted(root.glob("*/*/*"))):
        os.renames(path, path.parents[1] / ("train", "val")[number % 2] / path.parent.name / path.name)


def split_with_a_full_copy(root):
    clean = shutil.copytree(root, root.parent / ".clean")
    split_like_dassl(root)
    for domain in DOMAINS:
        (clean / domain).rename(root / domain / "full")


def split_with_a_partial_full_copy(root):
    for path in sorted(root.glob("*/*/*")):
        split = "test" if path.name == "003.png" else "full"
        os.renames(path, moved := path.parents[1] / split / path.parent.name / path.name)
        if split == "full":
            (copies := path.parents[1] / "valid" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(moved, copies / f"copy{path.name}")
    (root / "Art/lists").mkdir()


def wrap_like_office_31(root):
    for folder in sorted(root.glob("*/*")):
        os.renames(folder, folder.parent / "images" / folder.name)


CHANGES = {
    "images folder": wrap_like_office_31,
    "nested": nest,
    "archive's name": lambda root: root.rename(root.with_name("OfficeHomeDataset_10072016")),
    "Real_World": lambda root: (root / "Real World").rename(root / "Real_World"),
    "real_world": lambda root: (root / "Real World").rename(root / "real_world"),
    "RealWorld": lambda root: (root / "Real World").rename(root / "RealWorld"),
    "one lower-case domain": lambda root: (root / "Art").rename(root / "art"),
    "lower-case classes": lambda root: rename_all(root, "*/*", str.lower),
    "one domain's classes in upper case": lambda root: rename_all(root, "Product/*", str.upper),
    "upper-case extensions": lambda root: rename_all(root, "*/*/*", lambda name: name.replace("png", "PNG")),
    "accents and spaces": lambda root: rename_all(
        root, "*/*/*", lambda name: unicodedata.normalize("NFD", f"é {name}")
    ),
    "linked classes": link_classes,
    "litter": litter,
    "train and val": split_like_dassl,
    "full without test": split_with_a_partial_full_copy,
    "train, val and full": split_with_a_full_copy,
}


def facts(contents):
    domains = [(domain.name, domain.labels.tolist(), domain.fingerprint) for domain in contents.domains]
    return contents.classes, domains, contents.fingerprint, contents.differences


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return office_home(tmp_path_factory.mktemp("clean")).parent


@pytest.mark.parametrize("change", CHANGES)
def test_a_distribution_equals_the_clean_copy(change, clean, tmp_path):
    data_dir = tmp_path / "mes données"
    CHANGES[change](office_home(data_dir))
    expected = dataset("OfficeHome", clean).load(0)
    assert (list(expected.classes), [domain.name for domain in expected.domains]) == (list(CLASSES), list(DOMAINS))
    assert facts(dataset("OfficeHome", data_dir).load(0)) == facts(expected)


def test_an_untidy_copy_gives_the_same_records_and_other_counts_are_marked(clean, tmp_path):
    root = office_home(tmp_path / "untidy")
    for change in ("litter", "lower-case classes", "real_world", "nested"):
        CHANGES[change](root)
    for name, data_dir in [("first", clean), ("second", root.parent)]:
        run_here(
            tiny_sweep(
                "OfficeHome",
                tmp_path / name,
                data_dir=str(data_dir),
                cache_dir=str(tmp_path / f"{name}-cache"),
                test_envs=["R"],
            )
        )
    assert records(tmp_path / "first") == records(tmp_path / "second") != {}
    assert (
        "Not the published dataset: Art has 12 images, not the published 2,427" in Report(tmp_path / "second").render()
    )


@pytest.mark.parametrize(
    "change", ["nested", "images folder", "linked classes", "litter", "upper-case extensions", "one lower-case domain"]
)
def test_the_user_s_folder_is_as_forgiving(change, clean, tmp_path):
    CHANGES[change](office_home(tmp_path))
    contents, expected = (dataset(folder / "office_home").load(0) for folder in (tmp_path, clean))
    assert (contents.classes, contents.fingerprint) == (expected.classes, expected.fingerprint)


def test_domains_are_matched_by_name_not_position(tmp_path):
    for count, name in enumerate(["CALTECH", "LABELME", "SUN", "PASCAL"], start=1):
        write_images(tmp_path / "VLCS", [name], count=count)
    sizes = {domain.name: len(domain) for domain in dataset("VLCS", tmp_path).load(0).domains}
    assert list(sizes.items()) == [("Caltech101", 2), ("LabelMe", 4), ("SUN09", 6), ("VOC2007", 8)]


def test_a_class_missing_from_one_domain_shifts_no_label(tmp_path):
    write_images(tmp_path, classes=("ant", "bee", "cow"), count=2)
    shutil.rmtree(tmp_path / "c/ant")
    contents = dataset(tmp_path).load(0)
    assert contents.domains[2].labels.tolist() == [1, 1, 2, 2]
    assert contents.remarks == ["c has no images of ant"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda root: shutil.copytree(root / "Real World", root / "Real_World"),
            "both look like the domain Real World",
        ),
        (lambda root: shutil.copytree(root / "Art/TV", root / "Art/tv"), "differ only in spelling"),
        (lambda root: shutil.copytree(root / "Clipart", root / "Art/train"), "looks like a split"),
        (lambda root: shutil.rmtree(root / "Product"), "expected office_home/ with the folders"),
        (lambda root: (root / "Art/TV/loop").symlink_to(root / "Art/TV"), "links back"),
        (lambda root: (root / "Art/Bed").symlink_to(root / "gone"), "link to something that does not exist"),
        (lambda root: (root / "Art/TV/bad.jpg").write_text("<html>"), "bad.jpg: it is not an image"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(spoil, message, tmp_path):
    spoil(office_home(tmp_path))
    with pytest.raises(UserError, match=message):
        dataset("OfficeHome", tmp_path).load(0)


@pytest.mark.parametrize("train", ["imagenet/train", "ILSVRC/Data/CLS-LOC/train", "imagenet/ILSVRC/Data/CLS-LOC/train"])
def test_imagenet_renditions(train, tmp_path):
    wnids = ("n01443537", "n01484850", "n01494475")
    write_images(tmp_path, [train, "imagenet-sketch/sketch"], wnids, count=5)
    write_images(tmp_path, ["imagenet-r"], wnids[1:], count=3)
    (annotations := tmp_path / train.replace("Data", "Annotations") / wnids[0]).mkdir(parents=True, exist_ok=True)
    (annotations / "1.xml").write_text("<annotation/>")
    (tmp_path / "imagenet-r/README.txt").write_text("classes")
    rendition, sketch = (dataset(name, tmp_path).load(0) for name in ("ImageNetR", "ImageNetSketch"))
    assert (rendition.classes, list(map(len, rendition.domains))) == (list(wnids[1:]), [10, 6])
    assert (sketch.classes, list(map(len, sketch.domains))) == (list(wnids), [15, 15])
    run_here(tiny_sweep("ImageNetR", tmp_path / "out", data_dir=str(tmp_path)))
    assert [
        (cell["train_domains"], cell["test_domain"]) for cell in Report(tmp_path / "out", ["validation"]).cells()
    ] == [("ImageNet", "ImageNet-R")]


def test_splits_above_the_domains_are_refused(tmp_path):
    for split in ("train", "test"):
        write_images(tmp_path / split, count=2)
    with pytest.raises(UserError, match="looks like split/domain"):
        dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "number", "meant"),
    [("abc", 1, "b"), ("123", 1, "1"), ("123", 3, "3"), (["01", "02"], 1, "01"), (["0", "15", "30"], 1, "15")],
)
def test_a_number_is_a_name_where_it_could_be_either(names, number, meant, tmp_path):
    folder = dataset(write_images(tmp_path, names, count=1))
    assert folder.domain_names[folder.domain_index(number)] == meant


def test_a_position_among_numbered_domains_is_refused(tmp_path):
    with pytest.raises(UserError, match="a number is no position"):
        dataset(write_images(tmp_path, "123", count=1)).domain_index(0)
