"""CdSprites-N: squares and ellipses whose colour gives the shape away in training, and not after.

Shi et al., Gradient Matching for Domain Generalization, ICLR 2022, on the dSprites of Matthey et al., 2017.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Lock
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.hashing import digest, file_checksum, seed_hash
from oodbench.datasets.base import (
    DATASETS,
    Contents,
    Dataset,
    DatasetOptions,
    DatasetRef,
    Domain,
    generated_fingerprint,
)
from oodbench.datasets.reading import layouts
from oodbench.datasets.shared_hparams import SMALL_IMAGE_HPARAMS
from oodbench.hparams import Hparam, Space, log10_uniform, with_defaults

SIDE = 64
FACTORS = (2, 6, 40, 32, 32)
"""Shapes, scales, orientations and the two positions, in dSprites' order and without its hearts."""
SPRITES = int(np.prod(FACTORS))
SPRITES_FILE = "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz"
SPLIT_FILE = "train_test_val_split.pt"
_SQUARE_HALF_SIDE = 9.6
_ELLIPSE_SEMI_AXES = (12.8, 7.2)
_PIXEL_CENTRES = np.arange(SIDE, dtype=np.float32) + 0.5
_PUBLISHED = {"side": 64, "factors": (2, 6, 40, 32, 32), "square": 9.6, "ellipse": (12.8, 7.2)}
"""Written out apart from the constants, so that a change to those changes the fingerprint."""


def render(sprite: int) -> np.ndarray:
    """The mask of the sprite with that number."""
    shape, scale, orientation, x, y = map(int, np.unravel_index(sprite, FACTORS))
    angle = 2 * np.pi * orientation / (FACTORS[2] - 1)
    cos, sin = (float(part) / (0.5 + scale / 10) for part in (np.cos(angle), np.sin(angle)))
    across = _PIXEL_CENTRES - (16 + 32 * x / 31)
    down = _PIXEL_CENTRES[:, None] - (16 + 32 * y / 31)
    u, v = across * cos + down * sin, down * cos - across * sin
    if shape == 0:
        return np.maximum(abs(u), abs(v)) <= _SQUARE_HALF_SIDE
    return (u / _ELLIPSE_SEMI_AXES[0]) ** 2 + (v / _ELLIPSE_SEMI_AXES[1]) ** 2 <= 1


class _Sprites(NamedTuple):
    order: np.ndarray
    shapes: np.ndarray
    mask: Callable[[int], np.ndarray]


class CdSpritesOptions(DatasetOptions):
    images_per_domain: int | None = Field(None, ge=10)


class CdSprites(Dataset):
    Options = CdSpritesOptions
    options: CdSpritesOptions
    hparams: ClassVar[Space] = {
        **with_defaults(SMALL_IMAGE_HPARAMS, backbone="cnn7"),
        "lr": Hparam(1e-4, log10_uniform(-4.5, -3.5)),
        "weight_decay": Hparam(0.0, log10_uniform(-6, -2)),
    }
    small_images = True
    varies_by_trial = True
    checkpoint_freq = 100
    default_image_size = SIDE
    validation_domain = "validation"
    test_domain = "test"
    n_sources: ClassVar[int]

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self.domain_names = [*(f"train{env}" for env in range(self.n_sources)), "validation", "test"]
        share = SPRITES // len(self.domain_names)
        if (self.options.images_per_domain or 0) > share:
            raise UserError(f"dataset_options.images_per_domain: {self.name} has at most {share}")
        self.expected_sizes = [self.options.images_per_domain or share] * len(self.domain_names)

    def load(self, trial_seed: int) -> Contents:
        palette_file, sprites_file, split_file = self._authors_files()
        random = np.random.RandomState(seed_hash("CdSprites", trial_seed))
        palette = random.uniform(size=(self.n_sources, 2, 3))
        sprites = _Sprites(random.permutation(SPRITES), np.arange(SPRITES) // (SPRITES // 2), render)
        origin = "generated"
        if palette_file:
            palette, origin = (_read_palette(palette_file, self.n_sources), "generated in the Fish authors' colours")
        if sprites_file:
            sprites, origin = _read_sprites(sprites_file, split_file, random), "the Fish authors' files"

        checksums = [file and file_checksum(file) for file in (palette_file, sprites_file, split_file)]
        inputs = digest(self.name, self.options.images_per_domain, checksums)
        geometry = {"side": SIDE, "factors": FACTORS, "square": _SQUARE_HALF_SIDE, "ellipse": _ELLIPSE_SEMI_AXES}
        parameters = {**geometry, "name": f"CdSprites-{self.n_sources}"}
        fingerprint = generated_fingerprint(self, inputs, parameters, {**_PUBLISHED, "name": self.name})
        colours = (palette * 255).round().astype(np.uint8)
        share = len(sprites.order) // len(self.domain_names)
        domains = []
        for env, name in enumerate(self.domain_names):
            members = sprites.order[env * share :][: min(share, self.options.images_per_domain or share)]
            labels = sprites.shapes[members].astype(np.int64)
            if env < self.n_sources:
                painted = colours[env, labels]
            else:
                painted = colours.reshape(-1, 3)[random.randint(2 * self.n_sources, size=share)]
            read = _painter(sprites.mask, members, painted)
            sizes = np.full((len(members), 2), SIDE)
            domains.append(Domain(name, labels, digest(fingerprint, trial_seed, env), read, sizes))
        differences = [] if sprites_file else [f"the sprites are {origin}"]
        if len(domains[0]) < share:
            differences.append(f"a domain has {len(domains[0]):,} of its {share:,} images")
        return Contents(("square", "ellipse"), domains, fingerprint, origin, differences)

    def _authors_files(self) -> tuple[Path | None, Path | None, Path | None]:
        name = f"colors_{self.n_sources}.pt"
        starts = layouts.children_named(self.data_dir, ["cdsprites"]) if self.ref.data_dir else []
        folder = layouts.find_folder(starts, lambda folder: (folder / name).exists())
        if folder is None:
            return None, None, None
        if not (folder / SPRITES_FILE).exists():
            return folder / name, None, None
        return (folder / name, folder / SPRITES_FILE, folder / SPLIT_FILE if (folder / SPLIT_FILE).exists() else None)


def _painter(
    mask: Callable[[int], np.ndarray], members: np.ndarray, colours: np.ndarray
) -> Callable[[int], np.ndarray]:
    def paint(image: int) -> np.ndarray:
        pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
        pixels[mask(members[image])] = colours[image]
        return pixels

    return paint


def _read_palette(path: Path, n_sources: int) -> np.ndarray:
    stored = torch.load(path, map_location="cpu", weights_only=True)
    palette = np.array([[np.asarray(colour).ravel() for colour in pair] for pair in stored])
    if palette.shape != (n_sources, 2, 3) or palette.min() < 0 or palette.max() > 1:
        raise UserError(f"{path} should hold {n_sources} pairs of RGB colours between 0 and 1")
    return palette


def _read_sprites(path: Path, split_file: Path | None, random: np.random.RandomState) -> _Sprites:
    with np.load(path) as archive:
        shapes = archive["latents_classes"][:, 1]
    if split_file:
        order = np.asarray(torch.load(split_file, map_location="cpu", weights_only=True))
    else:
        order = random.permutation(np.flatnonzero(shapes < 2))
    first_use = Lock()

    @cache
    def packed() -> np.ndarray:
        # Unpacking takes 3 GB, and is not needed once the images are cached.
        with np.load(path) as archive:
            return np.packbits(archive["imgs"], axis=2)

    def mask(sprite: int) -> np.ndarray:
        with first_use:
            return np.unpackbits(packed()[sprite], axis=1).astype(bool)

    return _Sprites(order, shapes, mask)


for _n_sources in range(5, 55, 5):
    DATASETS.register(type(f"CdSprites-{_n_sources}", (CdSprites,), {"n_sources": _n_sources}))
