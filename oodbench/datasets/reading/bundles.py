"""Which images must stay on one side of a split: a subject's, identical ones, and all that these link."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import TRAIN, UNUSED, Domain

_PART_NAMES = ("train", "val", "test")


def bundled(domains: Sequence[Domain], by_checksum: bool) -> list[Domain]:
    """Bundles are numbered in order of appearance, so the names of the subjects make no difference."""
    keys = [_column(domains, "subjects")]
    if by_checksum:
        keys.append(_checksum_numbers(domains))
    used = _column(domains, "stated_split", TRAIN) != UNUSED
    components = _components([np.where(used, key, -1) for key in keys])
    _, firsts, positions, sizes = np.unique_all(components)
    numbers = np.full(len(firsts), -1)
    numbers[sizes > 1] = firsts[sizes > 1].argsort().argsort()
    by_domain = zip(domains, _by_domain(domains, numbers[positions]), strict=True)
    return [replace(domain, bundles=own) if own.max() >= 0 else domain for domain, own in by_domain]


def without_stated_leaks(domains: Sequence[Domain]) -> tuple[list[Domain], int]:
    """Of identical images in several stated parts, only those in the last part are used. Also how many are not.

    A subject in several parts is refused: the file contradicts itself.
    """
    if all(domain.stated_split is None for domain in domains):
        return list(domains), 0
    parts = _column(domains, "stated_split")
    # A domain that is all `val` or all `test` can be given any role. What it shares becomes a caution.
    divided = np.repeat([_is_divided(domain) for domain in domains], [len(domain) for domain in domains])
    compared = divided & (parts != UNUSED)
    subjects = _column(domains, "subjects")
    last = _last_parts(subjects, parts, compared)
    if len(early := np.flatnonzero(last > parts)):
        image, paths = early[0], [path for domain in domains for path in domain.paths or ()]
        other = np.flatnonzero(compared & (subjects == subjects[image]) & (parts == last[image]))[0]
        raise UserError(
            f"{paths[image]} is in {_PART_NAMES[parts[image]]} and {paths[other]} is in {_PART_NAMES[parts[other]]}, "
            'but they have one subject; correct the split, or set split = "" or subject = "" in dataset_options.columns'
        )
    copies = _last_parts(_checksum_numbers(domains), parts, compared) > parts
    by_domain = zip(domains, _by_domain(domains, np.where(copies, UNUSED, parts)), strict=True)
    return [d if d.stated_split is None else replace(d, stated_split=own) for d, own in by_domain], int(copies.sum())


def _is_divided(domain: Domain) -> bool:
    parts = domain.stated_split
    return parts is not None and (TRAIN in parts or len(np.unique(parts)) > 1)


def _last_parts(keys: np.ndarray, parts: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """For each compared image that has a key, the last part with that key; UNUSED for the others."""
    compared = compared & (keys >= 0)
    last = np.full(keys.max() + 2, UNUSED)
    np.maximum.at(last, keys[compared], parts[compared])
    return np.where(compared, last[keys], UNUSED)


def _components(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Equal for images that a chain of equal keys links. A negative key links nothing."""
    images = np.arange(len(keys[0]))
    links = []
    for key in keys:
        _, firsts, positions, _ = np.unique_all(key)
        links.append(np.where(key < 0, images, firsts[positions]))
    links = [link for link in links if (link != images).any()]
    if len(links) < 2:
        return links[0] if links else images
    # Importing these takes longer than most datasets take to list.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.tile(images, len(links)).astype(np.int32), np.concatenate(links).astype(np.int32)
    return connected_components(coo_array((np.ones(len(edges[0])), edges), (len(images),) * 2), directed=False)[1]


def _checksum_numbers(domains: Sequence[Domain]) -> np.ndarray:
    return np.unique_inverse(_column(domains, "checksums")).inverse_indices


def _column(domains: Sequence[Domain], field: str, absent: int = -1) -> np.ndarray:
    columns = [getattr(domain, field) for domain in domains]
    return np.concatenate([np.full(len(d), absent) if c is None else c for d, c in zip(domains, columns, strict=True)])


def _by_domain(domains: Sequence[Domain], column: np.ndarray) -> list[np.ndarray]:
    return np.split(column, np.cumsum([len(domain) for domain in domains])[:-1])
