import hashlib

import numpy as np
import pytest

from oodbench.core.hashing import digest
from oodbench.core.plugins import load_plugins
from oodbench.datasets import DATASETS
from oodbench.datasets.builtin import cdsprites, mnist
from tests.helpers import dataset

STORED = {
    "ColoredMNIST": ("cd210be59f3cc75b5858", "d322145205181f871c97"),
    "RotatedMNIST": ("67867e116b416dbb6f56", "df8910e150f37610743c"),
    "CdSprites-5": ("0d05741885b2d5b59b64", "6e88c0484e9c23166c42"),
}
"""From the release that wrote format 1. A generator that makes other images needs another fingerprint too."""


def write_digits(folder):
    random = np.random.RandomState(0)
    for name, values in [("images-idx3", random.randint(256, size=(60, 28, 28))), ("labels-idx1", np.arange(60) % 10)]:
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">i4").tobytes()
        (folder / f"t10k-{name}-ubyte").write_bytes(header + values.astype(np.uint8).tobytes())
    return folder


def identities(contents):
    """The fingerprints, and what they stand for."""
    outputs = hashlib.sha256()
    for domain in contents.domains:
        outputs.update(domain.labels.tobytes() + b"".join(domain.read(i).tobytes() for i in range(len(domain))))
    return digest(contents.fingerprint, [domain.fingerprint for domain in contents.domains]), outputs.hexdigest()[:20]


def load(name, folder):
    return dataset(name, write_digits(folder), **({"images_per_domain": 20} if "Sprites" in name else {})).load(1)


@pytest.mark.parametrize("name", STORED)
def test_a_fingerprint_keeps_standing_for_the_same_images(name, tmp_path):
    assert identities(load(name, tmp_path)) == STORED[name]


@pytest.mark.parametrize(
    ("name", "owner", "parameter", "value"),
    [
        ("ColoredMNIST", mnist.ColoredMNIST, "label_noise", 0.0),
        ("ColoredMNIST", mnist.ColoredMNIST, "colour_noise", (0.1, 0.2, 0.5)),
        ("RotatedMNIST", mnist.RotatedMNIST, "domain_names", ("0", "15", "30", "45", "60", "90")),
        ("CdSprites-5", DATASETS["CdSprites-5"], "n_sources", 4),
        ("CdSprites-5", cdsprites, "_SQUARE_HALF_SIDE", 5.0),
    ],
)
def test_a_parameter_changes_every_fingerprint(name, owner, parameter, value, tmp_path, monkeypatch):
    before = load(name, tmp_path)
    monkeypatch.setattr(owner, parameter, value)
    after = load(name, tmp_path)
    assert after.fingerprint != before.fingerprint
    assert not {domain.fingerprint for domain in after.domains} & {domain.fingerprint for domain in before.domains}


@pytest.mark.parametrize("base", ["RotatedMNIST", "CdSprites-5"])
def test_a_plug_ins_code_changes_the_fingerprints(base, tmp_path, monkeypatch):
    loaded = []
    for version in (1, 2):
        monkeypatch.setattr(DATASETS, "_entries", {base: DATASETS[base]})
        plugin = tmp_path / f"version{version}.py"
        plugin.write_text(
            "from oodbench.datasets import DATASETS\n"
            f"@DATASETS.register\nclass My{base[:-2]}(DATASETS[{base!r}]):\n    version = {version}\n"
        )
        load_plugins([plugin])
        loaded.append(load(f"My{base[:-2]}", tmp_path))
    assert loaded[0].fingerprint != loaded[1].fingerprint
    assert loaded[0].domains[0].fingerprint != loaded[1].domains[0].fingerprint
