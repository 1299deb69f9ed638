"""The hyperparameters of each run of one algorithm on one dataset."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from oodbench import hparams
from oodbench.algorithms import ALGORITHMS
from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import digest, seed_hash
from oodbench.core.plugins import code_version
from oodbench.datasets import Dataset
from oodbench.hparams import Draw, Hparams
from oodbench.jobs.sweep_file import Range, Search, Sweep
from oodbench.training.spec import SWAD_HPARAMS, SWAD_SUFFIX, algorithm_class

DEFAULT_DRAWS = 20
_BACKBONE_SWITCHES = {"resnet18": "resnet18.tv_in1k", "resnet50_augmix": "resnet50.ram_in1k"}
_VIT_SWITCHES = ("vit", "dinov2", "vit_attn_tune")


class HparamSearch:
    """Random draws, times the points of the grid, times the repeats."""

    def __init__(self, sweep: Sweep, algorithm: str, dataset: Dataset) -> None:
        space = dict(algorithm_class(algorithm).search_space(dataset))
        if algorithm.endswith(SWAD_SUFFIX):
            space |= SWAD_HPARAMS
        self._fixed: dict[str, Any] = {}
        self._grid: dict[str, list[Any]] = {}
        # Shared tables may hold other algorithms' keys; an algorithm's own table may not.
        layers: list[tuple[Search, set[str]]] = [(sweep, _every_name(dataset))]
        layers += [(sweep.per_dataset[dataset.name], layers[0][1])] if dataset.name in sweep.per_dataset else []
        layers += [(sweep.per_algorithm[name], set(space)) for name in _own_tables(sweep, algorithm)]
        searched = {}
        for layer, valid in layers:
            fixed = _without_switches(layer.hparams)
            for name in _names(layer, fixed, valid) & set(space):
                self._fixed.pop(name, None)
                self._grid.pop(name, None)
                if name in fixed:
                    self._fixed[name] = fixed[name]
                elif name in layer.grid:
                    self._grid[name] = layer.grid[name]
                else:
                    space[name] = replace(space[name], draw=_draw(layer.search[name]))
                    searched[name] = layer.search[name].model_dump()
        self._space = space
        self._grid = dict(sorted(self._grid.items()))
        self._repeats = sweep.repeats
        code = code_version(algorithm_class(algorithm))
        self.identity = digest(code, self._fixed, self._grid, searched, sweep.repeats, sweep.seed)
        n_hparams = sweep.n_hparams or (1 if self._grid and not searched else DEFAULT_DRAWS)
        self._draws = range(sweep.n_hparams_from, n_hparams)
        if not self._draws:
            raise UserError("n_hparams_from should be below n_hparams")

    @property
    def size(self) -> int:
        return (self._draws.stop - self._draws.start) * self._repeats * math.prod(map(len, self._grid.values()))

    def runs(self, trial_seed: int) -> Iterator[tuple[int, Hparams]]:
        """Each run's `hparams_seed` and hyperparameters. With no grid or repeats, these are DomainBed's."""
        points = [dict(zip(self._grid, values, strict=True)) for values in product(*self._grid.values())]
        for draw, repeat, point in product(self._draws, range(self._repeats), points):
            values = hparams.resolve(self._space, draw, trial_seed, self._fixed | point)
            # By its values and not its position, so that a wider grid reuses the finished points.
            number = seed_hash(draw, repeat, [values[name] for name in point]) if point or repeat else draw
            yield number, values


def _own_tables(sweep: Sweep, algorithm: str) -> list[str]:
    for name in sweep.per_algorithm:
        algorithm_class(name)
    return [
        name for name in dict.fromkeys([algorithm.removesuffix(SWAD_SUFFIX), algorithm]) if name in sweep.per_algorithm
    ]


def _every_name(dataset: Dataset) -> set[str]:
    return {*SWAD_HPARAMS, *(key for name in ALGORITHMS for key in ALGORITHMS[name].search_space(dataset))}


def _names(layer: Search, fixed: Mapping[str, Any], valid: set[str]) -> set[str]:
    """A fixed value overrides a grid or a range, so that a flag can pin what a file searches."""
    if both := set(layer.grid) & set(layer.search):
        raise UserError(f"hyperparameter {min(both)} has both a grid and a search range")
    names = {*fixed, *layer.grid, *layer.search}
    if strangers := names - valid:
        raise unknown("hyperparameter", min(strangers), {*valid, *_BACKBONE_SWITCHES})
    return names


def _draw(stated: Range) -> Draw:
    (kind,) = stated.model_fields_set
    return getattr(hparams, kind)(*getattr(stated, kind))


def _without_switches(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """DomainBed's backbone switches, as a `backbone`."""
    values = {name: value for name, value in fixed.items() if name != "vit_dropout"}
    switches = {name: values.pop(name) for name in (*_BACKBONE_SWITCHES, *_VIT_SWITCHES) if name in values}
    for name, value in switches.items():
        if hparams.Hparam(False).checked(name, value) and name in _VIT_SWITCHES:
            raise UserError(f"instead of {name}, set backbone to a timm name such as vit_base_patch14_dinov2.lvd142m")
        if value and values.setdefault("backbone", _BACKBONE_SWITCHES[name]) != _BACKBONE_SWITCHES[name]:
            raise UserError(f"hyperparameter {name} contradicts the backbone {values['backbone']}")
    return values
