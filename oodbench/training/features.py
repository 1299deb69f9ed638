"""A frozen backbone's embeddings of each image, computed once and shared by all runs and sweeps.

An image has a plain view and numbered augmented ones. Each view of a domain is embedded in blocks, which
any process may fill in any order. The first reader joins them into one file.
"""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from oodbench.compute import interruption
from oodbench.compute.hardware import Hardware
from oodbench.core import progress
from oodbench.core.files import whole
from oodbench.core.hashing import digest
from oodbench.core.locks import holding
from oodbench.datasets import augmentation
from oodbench.datasets.cache import augmentation_side
from oodbench.datasets.trial import TrialData
from oodbench.hparams import Hparams
from oodbench.networks.featurizer import Featurizer
from oodbench.networks.weights import initial_weights
from oodbench.training.batches import OPEN_FILES, as_floats, prefetched
from oodbench.training.spec import FEATURES_REVISION, PLAIN_VIEW, reads_features

if TYPE_CHECKING:
    from oodbench.training.models import Blueprint

_BLOCK = 256
_CPU_BATCH, _GPU_BATCH = 16, 128
log = logging.getLogger(__name__)


class FeatureCache:
    def __init__(self, data: TrialData, hparams: Hparams, hardware: Hardware) -> None:
        self._data, self._hparams, self._hardware = data, hparams, hardware
        dataset, cache_dir = data.dataset, Path(data.dataset.ref.cache_dir)
        weights = initial_weights(hparams["backbone"], hparams["pretrained"], cache_dir)
        # Random weights follow from a fixed seed and the libraries that draw them.
        origin = None if hparams["pretrained"] else [version("torch"), version("timm")]
        network = (FEATURES_REVISION, hparams["backbone"], weights, origin, hardware.precision)
        self.key = digest(*network, dataset.image_size, dataset.channels)
        """Equal where an image's embedding is."""
        self._folder = cache_dir / "features" / self.key
        self._opened = lru_cache(OPEN_FILES)(self._open)

    def embeddings(self, env: int, view: int = PLAIN_VIEW) -> np.ndarray:
        """Float32 [images in the domain, features], read-only. What is missing is embedded first."""
        return self._opened(env, view)

    def fill(self, views: dict[int, range], shard: int = 0, shards: int = 1) -> None:
        """This shard's blocks of those views of each domain."""
        blocks = [(env, start) for env in views for start in self._starts(env)][shard::shards]
        unjoined = {env for env in views if not all(self._path(env, view).exists() for view in views[env])}
        if not (blocks := [(env, start) for env, start in blocks if env in unjoined]):
            return
        for position in progress.count("Embedding", len(blocks)):
            env, start = blocks[position]
            self._fill_block(env, start, views[env])

    def _open(self, env: int, view: int) -> np.ndarray:
        if not (path := self._path(env, view)).exists():
            with self._lock(env):
                if not path.exists():
                    self._join(env, view)
        return np.asarray(np.load(path, mmap_mode="r"))

    def _join(self, env: int, view: int) -> None:
        for start in self._starts(env):
            self._fill_block(env, start, [view])
        blocks = [self._path(env, view, start) for start in self._starts(env)]
        shape = (len(self._data.labels(env)), np.load(blocks[0]).shape[1])
        with whole(self._path(env, view)) as scratch, scratch.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for block in blocks:
                file.write(np.load(block).data)
        for block in blocks:
            block.unlink()

    def _fill_block(self, env: int, start: int, views: Iterable[int]) -> None:
        with self._lock(env, start):
            # In this order, since a block is deleted only once the joined file is there.
            missing = [v for v in views if not (self._path(env, v, start).exists() or self._path(env, v).exists())]
            if not missing:
                return
            interruption.check()
            indices = np.arange(start, min(start + _BLOCK, len(self._data.labels(env))))
            for view, embeddings in zip(missing, self._embed(env, indices, missing), strict=True):
                with whole(self._path(env, view, start)) as scratch, scratch.open("wb") as file:
                    np.save(file, embeddings)

    @torch.no_grad()
    def _embed(self, env: int, indices: np.ndarray, views: list[int]) -> np.ndarray:
        """[view, image, feature]. A file that the image cache lacks is decoded once for all the views."""
        domain, side, device = self._data.contents.domains[env], self._data.dataset.image_size, self._hardware.device
        side_of = {view: side if view == PLAIN_VIEW else augmentation_side(domain, side) for view in views}
        sides, cache, embedded = list(set(side_of.values())), self._data.cache, []
        size = _GPU_BATCH if device.type == "cuda" else _CPU_BATCH
        batches = np.split(indices, range(size, len(indices), size))
        for rows, decoded in zip(
            batches, prefetched(lambda rows: cache.read(domain, rows, sides), batches), strict=True
        ):
            of_views = []
            for view in views:
                pixels = torch.from_numpy(decoded[sides.index(side_of[view])]).to(device)
                if view == PLAIN_VIEW:
                    images = as_floats(pixels, device)
                else:
                    settings = augmentation.of_view(domain, rows, view)
                    images = augmentation.apply(pixels, settings, side, self._hparams["augmentation"])
                of_views.append(self.featurizer.embed(images))
            embedded.append(torch.stack(of_views))
        return torch.cat(embedded, dim=1).float().cpu().numpy()

    @cached_property
    def featurizer(self) -> Featurizer:
        dataset, hardware = self._data.dataset, self._hardware
        log.info("Embedding images with %s into %s", self._hparams["backbone"], self._folder)
        # A run may get here between its seeding and its step.
        with torch.random.fork_rng(devices=[]):
            featurizer = Featurizer(
                self._hparams,
                dataset.channels,
                dataset.image_size,
                hardware.bf16,
                cache_dir=Path(dataset.ref.cache_dir),
            )
        return featurizer.to(hardware.device).eval()

    def _starts(self, env: int) -> range:
        return range(0, len(self._data.labels(env)), _BLOCK)

    def _path(self, env: int, view: int, start: int | None = None) -> Path:
        name = "plain" if view == PLAIN_VIEW else f"{self._hparams['augmentation']}{view}"
        return self._domain_folder(env) / (f"{name}.npy" if start is None else f"blocks/{name}-{start}.npy")

    def _lock(self, env: int, start: int | None = None) -> AbstractContextManager[None]:
        path = self._domain_folder(env) / ("lock" if start is None else f"blocks/{start}.lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        return holding(path)

    def _domain_folder(self, env: int) -> Path:
        return self._folder / self._data.contents.domains[env].fingerprint


def feature_cache(blueprint: Blueprint, data: TrialData) -> FeatureCache | None:
    """None for a model that must see the pixels."""
    return FeatureCache(data, blueprint.hparams, blueprint.hardware()) if reads_features(blueprint.hparams) else None


def plain_embeddings(blueprint: Blueprint, data: TrialData, env: int) -> np.ndarray | None:
    """A domain's unaugmented embeddings, which the model takes in place of its images. None if it has none."""
    cache = feature_cache(blueprint, data)
    return cache.embeddings(env) if cache else None
