"""Batches on the device. A training batch depends on the run's seed and the step, and on nothing else."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from oodbench.algorithms import Batch
from oodbench.datasets import augmentation
from oodbench.datasets.cache import augmentation_side
from oodbench.datasets.trial import TrialData
from oodbench.hparams import Hparams

T = TypeVar("T")
U = TypeVar("U")
_AHEAD = 2


def prefetched(load: Callable[[T], U], keys: Iterable[T]) -> Iterator[U]:
    with ThreadPoolExecutor(_AHEAD, "prefetch") as pool:
        waiting: deque[Future[U]] = deque()
        for key in keys:
            waiting.append(pool.submit(load, key))
            if len(waiting) > _AHEAD:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def staged(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """The arrays joined in a host tensor that can be copied to the device without waiting."""
    shape, dtype = (sum(map(len, arrays)), *arrays[0].shape[1:]), torch.from_numpy(arrays[0]).dtype
    tensor = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=tensor.numpy())
    return tensor


def as_floats(pixels: Tensor, device: torch.device) -> Tensor:
    """Uint8 [n, height, width, channels] to floats in [0, 1], [n, channels, height, width]."""
    return pixels.to(device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)


class TrainingBatches:
    """Draws with replacement from each training domain's in-split, as DomainBed does."""

    def __init__(self, data: TrialData, envs: Sequence[int], hparams: Hparams, seed: int, device: torch.device) -> None:
        self._seed, self._device = seed, device
        self._batch_size, self._augment = hparams["batch_size"], hparams["data_augmentation"]
        self._side = data.dataset.image_size
        self._domains = [data.contents.domains[env] for env in envs]
        self._pools = [data.split(env).inside for env in envs]
        self._images = [
            data.images(env, augmentation_side(domain, self._side) if self._augment else None)
            for env, domain in zip(envs, self._domains, strict=True)
        ]
        self._odds = [
            _class_balanced(domain.labels[pool]) if hparams["class_balanced"] else None
            for domain, pool in zip(self._domains, self._pools, strict=True)
        ]

    def over(self, steps: range) -> Iterator[Batch]:
        for parts, labels, random in prefetched(self._load, steps):
            images = [
                augmentation.apply(pixels.to(self._device, non_blocking=True), settings, self._side)
                if settings
                else as_floats(pixels, self._device)
                for pixels, settings in parts
            ]
            joined = torch.cat(images) if len(images) > 1 else images[0]
            yield Batch(joined, labels.to(self._device, non_blocking=True), len(self._domains), random)

    def _load(
        self, step: int
    ) -> tuple[list[tuple[Tensor, augmentation.Augmentation | None]], Tensor, np.random.Generator]:
        random = np.random.default_rng([self._seed, step])
        drawn, labels = [], []
        for domain, pool, images, odds in zip(self._domains, self._pools, self._images, self._odds, strict=True):
            chosen = random.choice(pool, self._batch_size, p=odds)
            drawn.append((images[chosen], augmentation.draw(domain.sizes[chosen], random) if self._augment else None))
            labels.append(domain.labels[chosen])
        parts = []
        # Domains that are cached at one size are augmented together.
        for _, alike in groupby(drawn, lambda part: part[0].shape):
            pixels, settings = zip(*alike, strict=True)
            parts.append((staged(pixels, self._device), augmentation.joined(settings) if self._augment else None))
        return parts, staged(labels, self._device), random


def _class_balanced(labels: np.ndarray) -> np.ndarray:
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.sum()
