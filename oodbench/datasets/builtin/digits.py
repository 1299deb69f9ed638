"""Digits, the usual single-source benchmark: train on MNIST, and test on four other sets of digits."""

import bz2
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.datasets.base import DATASETS, Contents, Dataset, DatasetRef, Domain
from oodbench.datasets.builtin.mnist import mnist_folder, read_mnist
from oodbench.datasets.reading import layouts
from oodbench.datasets.reading.decoding import decode
from oodbench.datasets.shared_hparams import SMALL_IMAGE_HPARAMS
from oodbench.hparams import with_defaults

_SOURCE, _CLEAN, _MNIST_M = "MNIST", "MNIST-test", "MNIST-M"
_COUNTS = {_SOURCE: 10_000, _CLEAN: 10_000, _MNIST_M: 9001, "SVHN": 26_032, "USPS": 2007, "SYN": 9553}
_SIDE = 32
_USPS_SIDE = 16
_HELD_APART_EVERY = 5


class _Labelled(NamedTuple):
    images: np.ndarray
    """Uint8 [n, height, width], with a last axis of 3 if in colour."""
    digits: np.ndarray

    def take(self, which: slice | np.ndarray) -> _Labelled:
        return _Labelled(self.images[which], self.digits[which])


def _read_mnist_m(labels: Path) -> _Labelled:
    rows = sorted(line.split() for line in labels.read_text("utf-8-sig").splitlines() if line.strip())
    paths = [labels.with_name("mnist_m_test") / name for name, _ in rows]
    images = [decode(path.read_bytes(), str(path), _SIDE) for path in paths]
    return _Labelled(np.stack(images), np.array([int(digit) for _, digit in rows]))


def _read_matlab(path: Path) -> _Labelled:
    from scipy.io import loadmat

    arrays = loadmat(path)
    return _Labelled(np.moveaxis(arrays["X"], 3, 0), arrays["y"].ravel() % 10)  # SVHN labels the zero 10.


def _read_usps(path: Path) -> _Labelled:
    """LIBSVM's format: the digit plus one, then `position:value` for each pixel, in [-1, 1]."""
    rows = [line.split() for line in bz2.decompress(path.read_bytes()).decode().splitlines()]
    values = np.array([[float(pixel.partition(":")[2]) for pixel in row[1:]] for row in rows], np.float32)
    images = ((values + 1) / 2 * 255).astype(np.uint8).reshape(len(rows), _USPS_SIDE, _USPS_SIDE)
    return _Labelled(images, np.array([int(row[0]) - 1 for row in rows]))


class _Target(NamedTuple):
    folders: tuple[str, ...]
    file: str
    read: Callable[[Path], _Labelled]

    def find(self, data_dir: Path) -> Path | None:
        starts = layouts.children_named(data_dir, self.folders)
        folder = layouts.find_folder(starts, lambda folder: (folder / self.file).is_file())
        return folder and folder / self.file


_TARGETS = {
    _MNIST_M: _Target(("mnist_m",), "mnist_m_test_labels.txt", _read_mnist_m),
    "SVHN": _Target(("svhn",), "test_32x32.mat", _read_matlab),
    "USPS": _Target(("usps",), "usps.t.bz2", _read_usps),
    "SYN": _Target(("syn", "SynthDigits"), "synth_test_32x32.mat", _read_matlab),
}


@DATASETS.register
class Digits(Dataset):
    """The protocol of Volpi et al., Generalizing to Unseen Domains via Adversarial Data Augmentation, NeurIPS 2018.

    The digits are by LeCun et al. (MNIST), Ganin and Lempitsky (MNIST-M, SYN), Netzer et al. (SVHN) and Hull (USPS).
    """

    hparams = with_defaults(SMALL_IMAGE_HPARAMS, backbone="digits_cnn", lr=1e-4, batch_size=32)
    steps = 10_001
    checkpoint_freq = 500
    default_image_size = _SIDE
    small_images = True

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        # Without any data, a dry run plans the whole benchmark.
        has_data = ref.data_dir and Path(ref.data_dir).is_dir() and mnist_folder(self.data_dir)
        present = [name for name, target in _TARGETS.items() if not has_data or target.find(self.data_dir)]
        self.test_domains = [_CLEAN, *present]
        self.domain_names = [_SOURCE, *self.test_domains]
        self.expected_sizes = [_COUNTS[name] for name in self.domain_names]

    def load(self, trial_seed: int) -> Contents:
        mnist = {part: _Labelled(*arrays) for part, arrays in read_mnist(self.data_dir).items()}
        if "t10k" not in mnist:
            raise UserError("Digits needs MNIST's t10k files too. python -m oodbench.download can fetch them")
        sets, differences = {_CLEAN: mnist["t10k"]}, []
        if "train" in mnist:
            sets[_SOURCE] = mnist["train"].take(slice(_COUNTS[_SOURCE]))
        for name, target in _TARGETS.items():
            if path := target.find(self.data_dir):
                with _named_errors(path):
                    sets[name] = target.read(path)
            else:
                differences.append(f"{name} is left out, for want of {target.folders[0]}/{target.file}")
        differences += [
            f"{name} has {len(labelled.digits):,} images, not the published {_COUNTS[name]:,}"
            for name, labelled in sets.items()
            if len(labelled.digits) != _COUNTS[name]
        ]
        if _SOURCE not in sets:
            differences.insert(0, _train_on_test_digits(sets))
        domains = [_domain(name, sets[name]) for name in self.domain_names]
        fingerprint = digest([domain.fingerprint for domain in domains])
        return Contents(tuple("0123456789"), domains, fingerprint, differences=differences)


def _train_on_test_digits(sets: dict[str, _Labelled]) -> str:
    """Divide MNIST's test digits between training and testing, and say how.

    MNIST-M's test image i is test digit i on a photograph, so it goes where its digit goes. The two halves of
    the file are by different groups of writers, hence every fifth digit and not the last fifth.
    """
    clean = sets[_CLEAN]
    apart = np.arange(len(clean.digits)) % _HELD_APART_EVERY == 0
    sets[_SOURCE], sets[_CLEAN] = clean.take(~apart), clean.take(apart)
    text = (
        f"MNIST's training digits are absent, so the source is {(~apart).sum():,} of its test digits, "
        f"and {_CLEAN} the other {apart.sum():,}"
    )
    if _MNIST_M not in sets:
        return text
    size = len(sets[_MNIST_M].digits)
    if not np.array_equal(sets[_MNIST_M].digits, clean.digits[:size]):
        raise UserError(
            "MNIST-M's test images are not in the order of MNIST's test digits, so those made from "
            "the source's digits cannot be left out. Add MNIST's train files"
        )
    sets[_MNIST_M] = sets[_MNIST_M].take(apart[:size])
    return f"{text}; {_MNIST_M} keeps the {apart[:size].sum():,} images that were made from the latter"


def _domain(name: str, labelled: _Labelled) -> Domain:
    images, labels = labelled.images, labelled.digits.astype(np.int64)
    fingerprint = digest(images.shape, hashlib.sha256(images.tobytes() + labels.tobytes()).hexdigest())

    def read(image: int) -> np.ndarray:
        return np.dstack([images[image]] * 3) if images.ndim == 3 else images[image]

    return Domain(name, labels, fingerprint, read, np.tile(images.shape[2:0:-1], (len(labels), 1)))


@contextmanager
def _named_errors(path: Path) -> Iterator[None]:
    from scipy.io.matlab import MatReadError

    try:
        yield
    except (OSError, ValueError, IndexError, KeyError, MatReadError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
