"""Training batches. Each depends on the run's seed and the step, and on nothing else."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodbench.algorithms import Batch
from oodbench.core.errors import UserError
from oodbench.datasets import augmentation
from oodbench.datasets.cache import Images, augmentation_side
from oodbench.datasets.trial import TrialData
from oodbench.networks import has_frozen_backbone
from oodbench.results.parts import unlabeled_images
from oodbench.training.batches import OPEN_FILES, as_floats, moved, prefetched, staged
from oodbench.training.features import FeatureCache
from oodbench.training.spec import PLAIN_VIEW, TrainSpec, domains_per_step

_Part = tuple[Tensor, augmentation.Augmentation | None]
"""Pixels or embeddings on the host, and how to augment them."""


class _Loaded(NamedTuple):
    labeled: list[_Part]
    labels: Tensor
    unlabeled: list[_Part]
    domain_ids: Sequence[int]
    random: np.random.Generator


class TrainingBatches:
    """Draws with replacement from each training domain's in-split, as DomainBed does."""

    def __init__(
        self, data: TrialData, spec: TrainSpec, device: torch.device, features: FeatureCache | None = None
    ) -> None:
        self._data, self._spec, self._device, self._features = data, spec, device, features
        self._batch_size, self._augment = spec.hparams["batch_size"], spec.hparams["data_augmentation"]
        self._n_views = spec.hparams["feature_views"] if has_frozen_backbone(spec.hparams) else None
        self._pools = {env: data.split(env).inside for env in spec.train_envs}
        self._cumulative_odds = {
            env: _class_balanced(data.labels(env)[pool])
            for env, pool in self._pools.items()
            if spec.hparams["class_balanced"]
        }
        self._unlabeled = _unlabeled_pools(data, spec)
        self._images = lru_cache(OPEN_FILES)(self._open_images)

    @property
    def smallest_domain(self) -> int:
        return min(map(len, self._pools.values()))

    @property
    def n_unlabeled_domains(self) -> int:
        """In each batch."""
        return domains_per_step(self._spec.hparams, len(self._unlabeled))

    def over(self, steps: range) -> Iterator[Batch]:
        # Copying embeddings takes less time than handing the work to a thread.
        return map(self._batch, map(self._load, steps) if self._features else prefetched(self._load, steps))

    def _batch(self, loaded: _Loaded) -> Batch:
        is_sample = len(loaded.domain_ids) < len(self._pools)
        return Batch(
            self._on_device(loaded.labeled),
            moved(loaded.labels, self._device),
            len(loaded.domain_ids),
            loaded.random,
            unlabeled=self._on_device(loaded.unlabeled) if loaded.unlabeled else None,
            domain_ids=moved(torch.tensor(loaded.domain_ids), self._device) if is_sample else None,
        )

    def _on_device(self, parts: list[_Part]) -> Tensor:
        inputs, side = [], self._data.dataset.image_size
        for on_host, settings in parts:
            x = moved(on_host, self._device)
            if settings:
                inputs.append(augmentation.apply(x, settings, side, self._spec.hparams["augmentation"]))
            else:
                inputs.append(x if self._features else as_floats(x, self._device))
        return torch.cat(inputs) if len(inputs) > 1 else inputs[0]

    def _load(self, step: int) -> _Loaded:
        random = np.random.default_rng([self._spec.seed, step])
        domain_ids, drawn, labels = self._some_domains(len(self._pools), random), [], []
        for env in (self._spec.train_envs[position] for position in domain_ids):
            if env in self._cumulative_odds:
                rows = self._cumulative_odds[env].searchsorted(random.random(self._batch_size), side="right")
            else:
                rows = random.integers(len(self._pools[env]), size=self._batch_size)
            chosen = self._pools[env][rows]
            drawn.append(self._augmented(env, chosen, random) if self._augment else (self._plain(env, chosen), None))
            labels.append(self._data.labels(env)[chosen])
        parts: list[_Part] = []
        # Domains that are cached at one size are augmented together.
        for _, alike in groupby(drawn, lambda part: part[0].shape):
            arrays, settings = zip(*alike, strict=True)
            parts.append((staged(arrays, self._device), augmentation.joined(settings) if settings[0] else None))
        return _Loaded(parts, staged(labels, self._device), self._load_unlabeled(step), domain_ids, random)

    def _load_unlabeled(self, step: int) -> list[_Part]:
        if not self._unlabeled:
            return []
        # A stream of their own leaves the labelled batches as they are without adaptation.
        random = np.random.default_rng([self._spec.seed, step, 1])
        pools = [self._unlabeled[position] for position in self._some_domains(len(self._unlabeled), random)]
        arrays = [self._plain(env, random.choice(pool, self._batch_size)) for env, pool in pools]
        return [(staged(arrays, self._device), None)]

    def _some_domains(self, count: int, random: np.random.Generator) -> Sequence[int]:
        wanted = domains_per_step(self._spec.hparams, count)
        return range(count) if wanted == count else sorted(random.choice(count, wanted, replace=False).tolist())

    def _plain(self, env: int, chosen: np.ndarray) -> np.ndarray:
        return (self._features.embeddings(env) if self._features else self._images(env, False))[chosen]

    def _augmented(
        self, env: int, chosen: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, augmentation.Augmentation | None]:
        domain = self._data.contents.domains[env]
        if self._n_views is None:
            return self._images(env, True)[chosen], augmentation.draw(domain.sizes[chosen], random)
        # A view's number means another augmentation for each image, so one number serves the domain's whole batch.
        view = PLAIN_VIEW + 1 + int(random.integers(self._n_views))
        if self._features:
            return self._features.embeddings(env, view).take(chosen, axis=0), None
        return self._images(env, True)[chosen], augmentation.of_view(domain, chosen, view)

    def _open_images(self, env: int, to_augment: bool) -> Images:
        domain, side = self._data.contents.domains[env], self._data.dataset.image_size
        return self._data.images(env, augmentation_side(domain, side) if to_augment else side)


def _class_balanced(labels: np.ndarray) -> np.ndarray:
    weights = 1 / np.bincount(labels)[labels]
    cumulative = (weights / weights.sum()).cumsum()
    return cumulative / cumulative[-1]


def _unlabeled_pools(data: TrialData, spec: TrainSpec) -> list[tuple[int, np.ndarray]]:
    if not spec.adapts:
        return []
    pools = [(env, pool) for env in spec.test_envs if len(pool := unlabeled_images(data, env, spec.protocol))]
    if not pools:
        raise UserError("domain adaptation has no unlabelled test images; raise uda_holdout_fraction")
    return pools
