"""The hyperparameters of each run of one row on one dataset."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from oodbench import hparams
from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.base import space_for
from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import seed_hash
from oodbench.datasets import Dataset
from oodbench.hparams import Draw, Hparams, Space
from oodbench.jobs.sweep_file import Range, RowSettings, Search, Sweep
from oodbench.results.protocol import NETWORK_HPARAMS
from oodbench.training.spec import SWAD_HPARAMS, SWAD_SUFFIX, algorithm_class

DEFAULT_DRAWS = 20
_BACKBONE_SWITCHES = {"resnet18": "resnet18.tv_in1k", "resnet50_augmix": "resnet50.ram_in1k"}
_VIT_SWITCHES = ("vit", "dinov2", "vit_attn_tune")
_USED_WITHOUT_TRAINING = (*NETWORK_HPARAMS, "prompts", "class_names")


class HparamSearch:
    """Random draws, times the points of the grid, times the repeats."""

    def __init__(self, sweep: Sweep, algorithm: str, dataset: Dataset, row: RowSettings | None = None) -> None:
        self._kind, self._dataset = algorithm_class(algorithm), dataset
        self._of_swad = SWAD_HPARAMS if algorithm.endswith(SWAD_SUFFIX) else {}
        if self._of_swad and not self._kind.trains:
            raise UserError(f"{self._kind.__name__} trains nothing, so there is nothing for SWAD to average")
        space = {**self._kind.search_space(dataset), **self._of_swad}
        self._spaces: dict[str, Space] = {}
        self.fixed: dict[str, Any] = {}
        self.grid: dict[str, list[Any]] = {}
        self.searched: dict[str, Range] = {}
        # Shared tables may hold other algorithms' keys; an algorithm's or a row's own may not.
        layers: list[tuple[Search, set[str]]] = [(sweep, _every_name(dataset))]
        layers += [(sweep.per_dataset[dataset.name], layers[0][1])] if dataset.name in sweep.per_dataset else []
        layers += [(sweep.per_algorithm[name], set(space)) for name in _own_tables(sweep, algorithm)]
        layers += [(row, set(space))] if row else []
        for layer, valid in layers:
            self._apply(layer, valid, set(space))
        self.stated_by_row = {*_without_switches(row.hparams), *row.grid, *row.search} if row else set()
        if row:
            self._pin()
        self.grid = dict(sorted(self.grid.items()))
        self.space = self._space_for("full")
        """Ids leave out the values that are its defaults, under any tuning."""
        for name, own in self.searched.items():
            _check_range(name, own, self.space[name])
        self._repeats = sweep.repeats
        n_hparams = sweep.n_hparams or (1 if self.grid and not self.searched else DEFAULT_DRAWS)
        self._draws = range(sweep.n_hparams_from, n_hparams)
        if not self._draws:
            raise UserError("n_hparams_from should be below n_hparams")
        if not self._kind.trains:
            self._draws, self._repeats = range(1), 1

    def _pin(self) -> None:
        """What the algorithm fixes counts as the row's own, so that the row stays in the sweep's table."""
        pinned = self._kind.pinned
        for name in self.stated_by_row & pinned.keys():
            if self.fixed.get(name) != pinned[name]:
                raise UserError(f"{self._kind.__name__} always has {name} = {pinned[name]!r}")
        for table in (self.fixed, self.grid, self.searched):
            for name in list(table):
                if name in pinned or not (self._kind.trains or name in _USED_WITHOUT_TRAINING):
                    del table[name]
        if self.searched and not self._kind.trains:
            raise UserError(f"{self._kind.__name__} has one draw, so give {min(self.searched)} a grid, not a search")
        self.fixed |= pinned
        self.stated_by_row |= pinned.keys()

    def _space_for(self, tuning: str) -> Space:
        if tuning not in self._spaces:
            space = {**space_for(self._kind, self._dataset, tuning), **self._of_swad}
            drawn = {name: replace(space[name], draw=_draw(own)) for name, own in self.searched.items()}
            self._spaces[tuning] = space | drawn
        return self._spaces[tuning]

    def _apply(self, layer: Search, valid: set[str], own: set[str]) -> None:
        fixed = _without_switches(layer.hparams)
        for name in _names(layer, fixed, valid) & own:
            for table in (self.fixed, self.grid, self.searched):
                table.pop(name, None)
            if name in fixed:
                self.fixed[name] = fixed[name]
            elif name in layer.grid:
                self.grid[name] = layer.grid[name]
            else:
                self.searched[name] = layer.search[name]

    @property
    def size(self) -> int:
        return (self._draws.stop - self._draws.start) * self._repeats * math.prod(map(len, self.grid.values()))

    def runs(self, trial_seed: int) -> Iterator[tuple[int, Hparams]]:
        """Each run's `hparams_seed` and hyperparameters. With no grid or repeats, these are DomainBed's."""
        points = [dict(zip(self.grid, values, strict=True)) for values in product(*self.grid.values())]
        for draw, repeat, point in product(self._draws, range(self._repeats), points):
            values = hparams.resolve(self.space, draw, trial_seed, self.fixed | point)
            if (tuning := values.get("tuning", "full")) != "full":
                values = hparams.resolve(self._space_for(tuning), draw, trial_seed, self.fixed | point)
            # By its values and not its position, so that a wider grid reuses the finished points.
            number = seed_hash(draw, repeat, [values[name] for name in point]) if point or repeat else draw
            yield number, values

    def possible(self, name: str) -> list[Any]:
        """Every value that a hyperparameter with no continuous range can take."""
        if name in self.fixed:
            return [self.fixed[name]]
        chosen = self.searched[name].choice if name in self.searched else None
        return self.grid.get(name) or [self.space[name].default, *(chosen or ())]

    def describe(self) -> dict[str, Any]:
        """As a recipe's `hparams`, `search` and `grid`. Fixing what would never vary is left out."""
        fixed = {name: self.space[name].checked(name, value) for name, value in sorted(self.fixed.items())}
        return {
            "hparams": {n: v for n, v in fixed.items() if self.space[n].draw or v != self.space[n].default},
            "search": {name: own.model_dump(exclude_none=True) for name, own in sorted(self.searched.items())},
            "grid": {
                name: sorted({self.space[name].checked(name, value) for value in values})
                for name, values in self.grid.items()
            },
        }

    def without_defaults(self, values: Hparams) -> Hparams:
        return {name: value for name, value in values.items() if value != self.space[name].default}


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


def _check_range(name: str, stated: Range, hparam: hparams.Hparam) -> None:
    """At its ends, so that a bad range is refused whichever values happen to be drawn."""
    if stated.choice is None and type(hparam.default) not in (int, float):
        raise UserError(f"hyperparameter {name} is not a number, so search it with choice")
    for value in stated.extremes():
        try:
            hparam.checked(name, int(value) if type(hparam.default) is int and not stated.choice else value)
        except UserError as error:
            raise UserError(f"the search range of {name} goes too far: {error}") from None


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
