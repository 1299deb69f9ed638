"""ColoredMNIST and RotatedMNIST, built from the trial seed so that all runs of a trial see the same data."""

import gzip
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest, seed_hash
from oodbench.datasets.base import DATASETS, Contents, Dataset, Domain, generated_fingerprint
from oodbench.datasets.reading import layouts
from oodbench.datasets.shared_hparams import SMALL_IMAGE_HPARAMS

_SIDE = 28
_DIGITS = 70_000
_PUBLISHED = {
    "ColoredMNIST": {"domains": 3, "label_noise": 0.25, "colour_noise": [0.1, 0.2, 0.9]},
    "RotatedMNIST": {"domains": 6, "angles": ["0", "15", "30", "45", "60", "75"]},
}
"""Written out apart from the classes, so that a change to those changes the fingerprint."""
Reader = Callable[[int], np.ndarray]


class _MNISTDomains(Dataset):
    hparams = SMALL_IMAGE_HPARAMS
    small_images = True
    varies_by_trial = True
    checkpoint_freq = 100
    default_image_size = _SIDE
    classes: tuple[str, ...]

    def make_domain(
        self, env: int, images: np.ndarray, digits: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, Reader]:
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        """What the images and labels depend on, besides the digits and the trial."""
        return {"domains": len(self.domain_names)}

    def load(self, trial_seed: int) -> Contents:
        images, digits = map(np.concatenate, zip(*read_mnist(self.data_dir).values(), strict=True))
        inputs = digest(self.name, hashlib.sha256(images.tobytes() + digits.tobytes()).hexdigest())
        fingerprint = generated_fingerprint(self, inputs, self.parameters(), _PUBLISHED.get(self.name, {}))
        random = np.random.RandomState(seed_hash(self.name, trial_seed))
        order = random.permutation(len(digits))
        domains = []
        for env, name in enumerate(self.domain_names):
            share = order[env :: len(self.domain_names)]
            labels, read = self.make_domain(env, images[share], digits[share], random)
            sizes = np.full((len(share), 2), _SIDE)
            domains.append(Domain(name, labels.astype(np.int64), digest(fingerprint, trial_seed, env), read, sizes))
        partial = [f"built from {len(digits):,} digits, not all {_DIGITS:,}"]
        return Contents(self.classes, domains, fingerprint, differences=partial if len(digits) != _DIGITS else ())


@DATASETS.register
class ColoredMNIST(_MNISTDomains):
    """Arjovsky et al., Invariant Risk Minimization, 2019."""

    domain_names = ("+90%", "+80%", "-90%")
    classes = ("5 to 9", "0 to 4")
    expected_sizes = (_DIGITS // 3,) * 3
    channels = 2
    label_noise = 0.25
    colour_noise = (0.1, 0.2, 0.9)

    def parameters(self) -> dict[str, Any]:
        noise = {"label_noise": float(self.label_noise), "colour_noise": list(map(float, self.colour_noise))}
        return super().parameters() | noise

    def make_domain(
        self, env: int, images: np.ndarray, digits: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, Reader]:
        labels = (digits < 5) ^ (random.uniform(size=len(digits)) < self.label_noise)
        colours = labels ^ (random.uniform(size=len(digits)) < self.colour_noise[env])
        lit_channel = np.stack([~colours, colours], axis=1)
        return labels, lambda image: images[image, :, :, None] * lit_channel[image]


@DATASETS.register
class RotatedMNIST(_MNISTDomains):
    """Ghifary et al., Domain Generalization for Object Recognition with Multi-task Autoencoders, ICCV 2015."""

    domain_names = ("0", "15", "30", "45", "60", "75")
    classes = tuple("0123456789")
    expected_sizes = (_DIGITS // 6,) * 6
    channels = 1

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {"angles": list(self.domain_names)}

    def make_domain(
        self, env: int, images: np.ndarray, digits: np.ndarray, random: np.random.RandomState
    ) -> tuple[np.ndarray, Reader]:
        def read(image: int) -> np.ndarray:
            rotated = Image.fromarray(images[image]).rotate(int(self.domain_names[env]), Image.Resampling.BILINEAR)
            return np.asarray(rotated)[:, :, None]

        return digits, read


def mnist_folder(data_dir: Path) -> Path | None:
    starts = layouts.children_named(data_dir, ["MNIST"])
    if not starts and (_parts_in(data_dir) or data_dir.name.upper() == "MNIST"):
        starts = [data_dir]
    return layouts.find_folder(starts, lambda folder: bool(_parts_in(folder)))


def read_mnist(data_dir: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The images and digits of the parts `train` and `t10k`, whichever are present."""
    folder = mnist_folder(data_dir)
    if folder is None:
        raise UserError(
            f"MNIST's idx files are not in {data_dir / 'MNIST'}. python -m oodbench.download can fetch them"
        )
    parts = {}
    for part in _parts_in(folder):
        images = _read_idx(_idx_file(folder, f"{part}-images-idx3-ubyte"))
        digits = _read_idx(_idx_file(folder, f"{part}-labels-idx1-ubyte"))
        if len(images) != len(digits):
            raise UserError(f"the image and label files in {folder} have different lengths")
        parts[part] = images, digits
    return parts


def _parts_in(folder: Path) -> list[str]:
    return [part for part in ("train", "t10k") if _idx_file(folder, f"{part}-images-idx3-ubyte").exists()]


def _idx_file(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_file() else folder / f"{name}.gz"


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">i4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise UserError(f"cannot read {path}: {error}") from None
