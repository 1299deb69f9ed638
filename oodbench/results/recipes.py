"""Recipes, and the rows of a table that they fill.

A job's folder holds a small file for each row that the job belongs to. Tables group by those files
alone, so two recipes cannot meet in a cell, whatever was launched before or lost since.
"""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import Field

from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.core.hashing import digest
from oodbench.core.settings import Settings
from oodbench.results.protocol import DEFAULT_DELTA, Protocol


class Damaged(UserError):
    """A record that cannot be read."""


class RuleSettings(Settings):
    delta: float = Field(DEFAULT_DELTA, ge=0)
    r0: float | None = Field(None, ge=0)
    metric: str = "accuracy"


class Recipe(Settings):
    """All that determines a row's runs, apart from their domains, trial and draw."""

    protocol: Protocol
    """The table's. A row under `[rows]` may depart from its network and steps."""
    algorithm: str
    revision: int = 1
    code: str | None = None
    """A checksum of a plug-in's source."""
    weights: dict[str, str] = Field(default_factory=dict)
    """A checksum of the initial weights, by backbone."""
    hparams: dict[str, Any] = Field(default_factory=dict)
    search: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, list[Any]] = Field(default_factory=dict)
    steps: int | None = None
    repeats: int = 1
    seed: int = 0
    score_training_splits: bool = False
    pruning: dict[str, Any] | None = None
    """Under successive halving, all that decides which draws survive: their range, the rules and their settings."""
    imported: str | None = None
    """For runs that stored no recipe, DomainBed's and format 1's: whatever is known to tell them apart."""

    @cached_property
    def key(self) -> str:
        return digest(self.protocol.key, self.model_dump(exclude_defaults=True, exclude={"protocol"}))


class TableKey(NamedTuple):
    protocol: str
    n_training: int
    """The number of training domains, which tells leave-one-out from single-source."""


class Label(Settings):
    """Says which row of which table a job's result belongs in."""

    prefix: ClassVar[str]
    label: str
    n_training: int

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def table(self) -> TableKey:
        raise NotImplementedError

    @property
    def file_name(self) -> str:
        return f"{self.prefix}-{self.key}.json"

    @classmethod
    def read_all(cls, folder: Path, known: dict[str, Self], names: Iterable[str] | None = None) -> list[Self]:
        """Those in a folder, whose listing `names` may give. `known` spares parsing equal files again."""
        found = sorted(name for name in names or os.listdir(folder) if name.startswith(f"{cls.prefix}-"))
        for name in found:
            if name not in known:
                try:
                    known[name] = cls.model_validate(read_json(folder / name))
                except ValueError:
                    raise Damaged(f"{folder / name} is damaged; delete it and launch again") from None
        return [known[name] for name in found]


class Row(Label):
    prefix = "row"
    recipe: Recipe
    rule_settings: RuleSettings = Field(default_factory=RuleSettings)
    selection: list[str] | None = None
    """The rules that its launch named."""
    baseline: str | None = None
    """The label of the row that its launch compares the others with."""
    split: str | None = None
    """How its launch chose the training and test domains."""
    position: int = 0
    """Its place under `[rows]`, counted from 1."""

    @cached_property
    def key(self) -> str:
        return digest(
            self.label, self.n_training, self.recipe.key, self.rule_settings.model_dump(exclude_defaults=True)
        )

    @cached_property
    def table(self) -> TableKey:
        return TableKey(self.recipe.protocol.table_key, self.n_training)


class PosthocRow(Label):
    """A post-hoc method with its settings: one further line under each row of a table."""

    prefix = "posthoc"
    protocol: str
    method: str
    recipe: str
    """A digest of the method's code, settings and given weights."""
    rules: list[str]
    only: list[str] = Field(default_factory=list)
    """The labels of the rows that it applies to, if not all."""

    @cached_property
    def key(self) -> str:
        return digest(self.label, self.n_training, self.protocol, self.recipe)

    @property
    def table(self) -> TableKey:
        return TableKey(self.protocol, self.n_training)
