"""One trial's view of a dataset: its splits and its pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oodbench.datasets.base import TEST, Contents, Dataset
from oodbench.datasets.cache import ImageCache, Images
from oodbench.datasets.splits import Split, Splits, divide, split_domain, split_domains


@dataclass(frozen=True)
class TrialData:
    dataset: Dataset
    contents: Contents
    trial_seed: int
    holdout_fraction: float

    @cached_property
    def cache(self) -> ImageCache:
        return ImageCache(self.dataset, self.contents)

    @cached_property
    def _splits(self) -> list[Splits]:
        return split_domains(self.contents.domains, self.trial_seed, self.holdout_fraction)

    def split(self, env: int) -> Split:
        """Of a domain that is trained on: the training images, and those held out."""
        domain = self.contents.domains[env]
        if domain.name == self.dataset.validation_domain and domain.stated_split is not None:
            return Split(np.empty(0, np.int64), self.validation_images(env))
        return self._splits[env].trained

    def test_split(self, env: int) -> Split:
        """Of a domain that is tested on: the scored images, and those that the oracle reads."""
        return self._splits[env].tested

    def tested_images(self, env: int) -> np.ndarray:
        """Of a domain that is tested on: all that some trial may score."""
        stated, split = self.contents.domains[env].stated_split, self.test_split(env)
        return split.inside if stated is not None and TEST in stated else np.concatenate(split)

    def adaptation_split(self, env: int, fraction: float) -> Split:
        """Of the scored images: those that stay so, and those that domain adaptation sees unlabelled.

        As in DomainBed, they are split again with the same seed.
        """
        inside = self.test_split(env).inside
        order = split_domain(len(inside), env, self.trial_seed, 0).inside
        return divide(self.contents.domains[env], inside[order], fraction)

    def validation_images(self, env: int) -> np.ndarray:
        """Of a domain that only validates, shuffled."""
        return self._splits[env].validating

    def images(self, env: int, side: int | None = None) -> Images:
        return self.cache.images(self.contents.domains[env], side or self.dataset.image_size)

    def labels(self, env: int) -> np.ndarray:
        return self.contents.domains[env].labels
