"""DomainBed's split of a domain into an in-split and a held-out out-split."""

from typing import NamedTuple

import numpy as np

from oodbench.core.hashing import seed_hash


class Split(NamedTuple):
    inside: np.ndarray
    outside: np.ndarray


def split_domain(size: int, env: int, trial_seed: int, holdout_fraction: float) -> Split:
    order = np.random.RandomState(seed_hash(trial_seed, env)).permutation(size)
    held_out = int(size * holdout_fraction)
    return Split(inside=order[held_out:], outside=order[:held_out])
