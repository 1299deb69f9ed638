"""What must stay together does, a stated split is followed, and other data keeps DomainBed's split."""

import shutil

import numpy as np
import pytest

from oodbench.datasets import Domain, ImageFolder
from oodbench.datasets.base import TEST, TRAIN, VALIDATION
from oodbench.datasets.reading.bundles import bundled
from oodbench.datasets.splits import split_domain, split_domains
from oodbench.datasets.trial import TrialData
from tests.helpers import dataset, write_images


def domain(size, **columns):
    return Domain("name", np.zeros(size), "", None, None, **{key: np.array(value) for key, value in columns.items()})


@pytest.mark.parametrize("seed", range(40))
def test_no_subject_or_copy_is_on_both_sides_in_any_domain(seed):
    random = np.random.default_rng(seed)
    sizes = random.choice([1, 2, 7, 60], 5)
    made = [domain(n, subjects=random.integers(-1, 90, n), checksums=random.integers(0, 900, n)) for n in sizes]
    splits = [one.trained for one in split_domains(bundled(made, by_checksum=True), seed, 0.2)]
    for size, split in zip(sizes, splits, strict=True):
        assert sorted(np.concatenate(split)) == list(range(size))
        assert len(split.inside)
    for field in ("subjects", "checksums"):
        inside, outside = (
            {value for own, split in zip(made, splits, strict=True) for value in getattr(own, field)[split[side]]}
            for side in (0, 1)
        )
        assert inside & outside <= {-1}


def test_subjects_are_held_out_in_the_right_share_whatever_their_size():
    subjects = np.repeat(np.arange(100), [2, 8] * 50)
    domains = bundled([domain(500, subjects=subjects)], by_checksum=False)
    held = [split_domains(domains, trial, 0.2)[0].trained.outside for trial in range(60)]
    assert all(abs(len(outside) - 100) <= 4 for outside in held)
    assert np.mean(subjects[np.concatenate(held)] % 2) == pytest.approx(0.8, abs=0.04)
    assert len({frozenset(outside) for outside in held}) == 60


def test_of_two_subjects_one_validates():
    domains = bundled([domain(10, subjects=[0] * 5 + [1] * 5)], by_checksum=False)
    assert list(map(len, split_domains(domains, 0, 0.2)[0].trained)) == [5, 5]


@pytest.mark.parametrize(
    ("counts", "beside_a_val_split", "trained", "tested", "validating"),
    [
        ((50, 20, 30), False, (50, 20), (30, 20), 20),
        ((50, 20, 0), False, (50, 20), (50, 20), 20),
        ((50, 0, 30), False, (40, 10), (30, 10), 80),
        ((50, 0, 0), False, (40, 10), (40, 10), 50),
        ((50, 0, 0), True, (50, 0), (40, 10), 50),
        ((0, 20, 0), True, (16, 4), (16, 4), 20),
        ((0, 0, 30), True, (24, 6), (30, 0), 30),
    ],
)
def test_a_stated_split_in_each_role(counts, beside_a_val_split, trained, tested, validating):
    stated = np.repeat([TRAIN, VALIDATION, TEST], counts)
    other = domain(2, stated_split=[TRAIN, VALIDATION if beside_a_val_split else TRAIN])
    splits = split_domains([domain(len(stated), stated_split=stated), other], 0, 0.2)[0]
    assert (tuple(map(len, splits.trained)), tuple(map(len, splits.tested))) == (trained, tested)
    assert len(splits.validating) == validating
    assert not counts[0] or set(stated[splits.trained.inside]) == {TRAIN}
    assert not counts[2] or set(stated[splits.tested.inside]) == {TEST}
    assert not set(splits.tested.inside) & set(splits.tested.outside)
    assert (np.diff(splits.tested.inside) < 0).any()


def test_a_copy_changes_the_split_and_fingerprint_of_its_domain_alone(tmp_path):
    root = write_images(tmp_path)
    for number in range(12):
        shutil.copy(root / f"b/cat/{number:03}.png", root / f"b/cat/{number:03} (1).png")
    own = dataset(root)
    data = TrialData(own, own.load(0), 3, 0.2)
    for env in (0, 2):
        assert all(map(np.array_equal, data.split(env), split_domain(24, env, 3, 0.2), strict=True))
    paths = data.contents.domains[1].paths
    for split in (data.split(1), data.adaptation_split(1, 0.5)):
        inside, outside = ({paths[image].replace(" (1)", "") for image in side} for side in split)
        assert outside
        assert not inside & outside

    class Published(ImageFolder):
        counts = dict.fromkeys("abc")

    published = Published(own.ref.model_copy(update={"data_dir": str(root)})).load(0)
    pairs = zip(published.domains, data.contents.domains, strict=True)
    assert [first.fingerprint == second.fingerprint for first, second in pairs] == [True, False, True]
    assert published.fingerprint != data.contents.fingerprint
