"""Splitting domains: as DomainBed does, unless the data states its split or has images that must stay together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodbench.core.hashing import seed_hash
from oodbench.datasets.base import TEST, TRAIN, UNUSED, VALIDATION, Domain

Sides = dict[int, bool]
"""Whether each bundle is held out."""


class Split(NamedTuple):
    inside: np.ndarray
    outside: np.ndarray


class Splits(NamedTuple):
    """A domain's images, shuffled, for each role that a run can give it."""

    trained: Split
    tested: Split
    validating: np.ndarray


class _Parts(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    used: np.ndarray

    @property
    def trainable(self) -> np.ndarray:
        """A domain without training rows is trained on only where a sweep says so, and then whole."""
        return self.train if len(self.train) else self.used


def split_domain(size: int, env: int, trial_seed: int, holdout_fraction: float) -> Split:
    order = _shuffled(size, env, trial_seed)
    held_out = int(size * holdout_fraction)
    return Split(inside=order[held_out:], outside=order[:held_out])


def split_domains(domains: Sequence[Domain], trial_seed: int, holdout_fraction: float) -> list[Splits]:
    """All at once, since a bundle can span domains. docs/datasets.md has the table of what a stated split gives."""
    orders = [_shuffled(len(domain), env, trial_seed) for env, domain in enumerate(domains)]
    parts = [_parts(domain, order) for domain, order in zip(domains, orders, strict=True)]
    states_validation = any(len(own.train) and len(own.validation) for own in parts)
    is_settled = [
        states_validation and domain.stated_split is not None and TRAIN in domain.stated_split for domain in domains
    ]
    sides: Sides = {}
    for domain, own, settled in zip(domains, parts, is_settled, strict=True):
        if settled:
            sides |= _sides(domain, own.train, held_out=False) | _sides(domain, own.validation, held_out=True)
    for domain, own in zip(domains, parts, strict=True):
        # Other domains could otherwise hold out all of a small domain's bundles, and leave it nothing to train on.
        for bundle in _sides(domain, own.trainable[-1:], held_out=False):
            sides.setdefault(bundle, False)

    found = []
    for domain, own, settled in zip(domains, parts, is_settled, strict=True):
        trained = (
            Split(own.train, own.validation) if settled else divide(domain, own.trainable, holdout_fraction, sides)
        )
        if len(own.test):
            oracle = own.validation if len(own.validation) else divide(domain, own.train, holdout_fraction).outside
            tested = Split(own.test, oracle)
        else:
            tested = trained if len(trained.outside) else divide(domain, own.used, holdout_fraction)
        found.append(Splits(trained, tested, own.validation if len(own.validation) else own.used))
    return found


def divide(domain: Domain, images: np.ndarray, fraction: float, sides: Sides | None = None) -> Split:
    """Hold out about that share of some shuffled images. Bundles keep to `sides`, which gains the new ones."""
    wanted = int(len(images) * fraction)
    if domain.bundles is None or not len(images):
        return Split(images[wanted:], images[:wanted])
    sides = {} if sides is None else sides
    # A free image is a bundle of one, under a negative number.
    numbers, _, positions, sizes = np.unique_all(
        np.where(domain.bundles[images] < 0, -1 - images, domain.bundles[images])
    )
    held_out = np.array([sides.get(number, False) for number in numbers.tolist()])
    # In the order of their first images, large bundles would come early and be held out more often than small ones.
    shuffled = np.random.RandomState(images[:8]).permutation(len(numbers))
    undecided = shuffled[[number not in sides for number in numbers[shuffled].tolist()]]
    held = int(sizes[held_out].sum())
    for bundle, size in zip(undecided.tolist(), sizes[undecided].tolist(), strict=True):
        if held + size / 2 <= wanted and held + size < len(images):
            held_out[bundle] = True
            held += size
    if held == 0 < wanted and len(undecided) and len(numbers) > 1:
        held_out[undecided[sizes[undecided].argmin()]] = True
    sides.update(zip(numbers[numbers >= 0].tolist(), held_out[numbers >= 0].tolist(), strict=True))
    return Split(images[~held_out[positions]], images[held_out[positions]])


def _shuffled(size: int, env: int, trial_seed: int) -> np.ndarray:
    return np.random.RandomState(seed_hash(trial_seed, env)).permutation(size)


def _parts(domain: Domain, order: np.ndarray) -> _Parts:
    stated = np.full(len(domain), TRAIN) if domain.stated_split is None else domain.stated_split[order]
    return _Parts(order[stated == TRAIN], order[stated == VALIDATION], order[stated == TEST], order[stated != UNUSED])


def _sides(domain: Domain, images: np.ndarray, held_out: bool) -> Sides:
    return {} if domain.bundles is None else {n: held_out for n in domain.bundles[images].tolist() if n >= 0}
