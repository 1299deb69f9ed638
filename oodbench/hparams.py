"""Hyperparameters: a default and a search range each, drawn exactly as DomainBed draws them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import seed_hash

Hparams = dict[str, Any]
Draw = Callable[[np.random.RandomState], Any]


def uniform(low: float, high: float) -> Draw:
    return lambda random: random.uniform(low, high)


def log10_uniform(low: float, high: float) -> Draw:
    return lambda random: 10 ** random.uniform(low, high)


def log2_uniform(low: float, high: float) -> Draw:
    return lambda random: 2 ** random.uniform(low, high)


def choice(*options: Any) -> Draw:
    return lambda random: options[random.randint(len(options))]


@dataclass(frozen=True)
class Hparam:
    """The default's type is the hyperparameter's: draws of an integer one are truncated."""

    default: Any
    draw: Draw | None = None
    minimum: float = 0
    maximum: float = math.inf
    options: Sequence[str] = ()

    def checked(self, name: str, value: Any) -> Any:
        kind = type(self.default)
        if {kind, type(value)} == {int, float} and math.isfinite(value) and kind(value) == value:
            value = kind(value)
        if type(value) is not kind:
            raise UserError(f"hyperparameter {name} should be of type {kind.__name__}, not {value!r}")
        if kind in (int, float) and not (self.minimum <= value <= self.maximum and math.isfinite(value)):
            raise UserError(f"hyperparameter {name} should be in [{self.minimum}, {self.maximum}], not {value}")
        if self.options and value not in self.options:
            raise unknown(name, value, self.options)
        return value


Space = Mapping[str, Hparam]


def with_defaults(space: Space, **defaults: Any) -> dict[str, Hparam]:
    return {**space, **{name: replace(space[name], default=value) for name, value in defaults.items()}}


def resolve(space: Space, hparams_seed: int, trial_seed: int, fixed: Mapping[str, Any]) -> Hparams:
    """The defaults for seed 0, a random draw otherwise, and `fixed` over either."""
    values = {}
    for name, hparam in space.items():
        if name in fixed:
            values[name] = hparam.checked(name, fixed[name])
        elif hparams_seed == 0 or hparam.draw is None:
            values[name] = hparam.default
        else:
            drawn = _draw(hparam.draw, name, hparams_seed, trial_seed)
            values[name] = hparam.checked(name, int(drawn) if type(hparam.default) is int else drawn)
    return values


@cache
def _draw(draw: Draw, name: str, hparams_seed: int, trial_seed: int) -> Any:
    generator = _generator()
    generator.seed(seed_hash(seed_hash(hparams_seed, trial_seed), name))
    return draw(generator)


@cache
def _generator() -> np.random.RandomState:
    """Reseeding one generator is twenty times cheaper than making one per draw."""
    return np.random.RandomState()
