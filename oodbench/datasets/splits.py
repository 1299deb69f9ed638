"""Splitting domains: as DomainBed does, unless the data states its split or has images that must stay together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodbench.core.hashing import seed_hash
from oodbench.datasets.base import TEST, TRAIN, UNUSED, VALIDATION, Domain


class Split(NamedTuple):
    inside: np.ndarray
    outside: np.ndarray


class Splits(NamedTuple):
    """A domain's images, shuffled, for each role that a run can give it."""

    trained: Split
    tested: Split
    validating: np.ndarray


def split_domain(size: int, env: int, trial_seed: int, holdout_fraction: float) -> Split:
    order = _shuffled(size, env, trial_seed)
    held_out = int(size * holdout_fraction)
    return Split(inside=order[held_out:], outside=order[:held_out])


def split_domains(domains: Sequence[Domain], trial_seed: int, holdout_fraction: float) -> list[Splits]:
    """All at once, since a bundle can span domains. docs/datasets.md has the table of what a stated split gives."""
    divider = _Divider(domains, holdout_fraction)
    states_validation = any(map(_states_validation, domains))
    found = []
    for env, domain in enumerate(domains):
        order = _shuffled(len(domain), env, trial_seed)
        stated = np.full(len(domain), TRAIN) if domain.stated_split is None else domain.stated_split[order]
        train, validation, test = (order[stated == part] for part in (TRAIN, VALIDATION, TEST))
        used = order[stated != UNUSED]
        if len(train) and domain.stated_split is not None and states_validation:
            trained = Split(train, validation)
        else:
            trained = divider.divide(domain, train if len(train) else used)
        if len(test):
            tested = Split(test, validation if len(validation) else divider.divide(domain, train).outside)
        else:
            tested = trained if len(trained.outside) else divider.divide(domain, used)
        found.append(Splits(trained, tested, validation if len(validation) else used))
    return found


def _shuffled(size: int, env: int, trial_seed: int) -> np.ndarray:
    return np.random.RandomState(seed_hash(trial_seed, env)).permutation(size)


def _states_validation(domain: Domain) -> bool:
    return domain.stated_split is not None and TRAIN in domain.stated_split and VALIDATION in domain.stated_split


class _Divider:
    """Holds out a share of some images, and keeps each bundle on the side where it first fell."""

    def __init__(self, domains: Sequence[Domain], holdout_fraction: float) -> None:
        self._fraction = holdout_fraction
        self._held_out: dict[int, bool] = {}
        for domain in filter(_states_validation, domains):
            if domain.bundles is not None:
                self._held_out |= dict(zip(domain.bundles.tolist(), domain.stated_split != TRAIN, strict=True))
        self._held_out.pop(-1, None)

    def divide(self, domain: Domain, images: np.ndarray) -> Split:
        wanted = int(len(images) * self._fraction)
        if domain.bundles is None:
            return Split(images[wanted:], images[:wanted])
        # A free image is a bundle of one, under a negative number.
        bundles = np.where(domain.bundles[images] < 0, -1 - images, domain.bundles[images])
        numbers, firsts, positions, sizes = np.unique_all(bundles)
        sides = [self._held_out.get(number) for number in numbers.tolist()]
        held = int(sizes[np.array(sides, bool)].sum())
        # Ordered by first image, large bundles would come early and be held out more often than small ones.
        for bundle in np.random.RandomState(images[:8]).permutation(len(numbers)).tolist() if len(firsts) else ():
            if sides[bundle] is None:
                size = int(sizes[bundle])
                comes_closer = held + size / 2 <= wanted
                sides[bundle] = held + size < len(images) and (comes_closer or held == 0 < wanted)
                held += size * sides[bundle]
                if numbers[bundle] >= 0:
                    self._held_out[int(numbers[bundle])] = bool(sides[bundle])
        outside = np.array(sides, bool)[positions]
        return Split(images[~outside], images[outside])
