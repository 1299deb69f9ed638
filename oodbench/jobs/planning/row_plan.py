"""One row of a sweep on one dataset: its runs' hyperparameters, and the recipe that they share."""

from itertools import product
from typing import Any

from oodbench.core.plugins import code_version
from oodbench.hparams import Hparams
from oodbench.jobs.graph import Labels
from oodbench.jobs.planning.dataset_plan import DatasetPlan
from oodbench.jobs.planning.search import HparamSearch
from oodbench.jobs.sweep_file import RowSettings
from oodbench.results.protocol import Protocol, network_of
from oodbench.results.recipes import Label, Recipe, Row
from oodbench.training.spec import algorithm_class


class RowPlan:
    def __init__(self, plan: DatasetPlan, label: str, settings: RowSettings, position: int = 0) -> None:
        self.plan, self.label, self.position = plan, label, position
        self.algorithm, self.kind = settings.algorithm, algorithm_class(settings.algorithm)
        self.steps = settings.steps if self.kind.trains else 1
        self.code = code_version(self.kind)
        self.search = HparamSearch(plan.sweep, self.algorithm, plan.dataset, settings)
        shared = HparamSearch(plan.sweep, self.algorithm, plan.dataset)
        self._table_values = {name: shared.possible(name)[0] for name in self.search.stated_by_row}
        self._rows: dict[tuple[str, int], tuple[Row, Labels]] = {}

    def protocol(self, hparams: Hparams) -> Protocol:
        """A run's own."""
        return self.plan.protocol(network_of(hparams), self.steps)

    def row(self, hparams: Hparams, n_training: int) -> tuple[Row, Labels]:
        """The row that a run belongs in, also as files for its folder.

        What the row itself states of the network leaves it in the sweep's table. What the whole sweep
        varies, as with a grid over backbones, makes a table for each value.
        """
        table = self.plan.protocol(network_of(hparams | self._table_values))
        if (table.key, n_training) not in self._rows:
            sweep, dataset = self.plan.sweep, self.plan.dataset
            has_own_targets = dataset.test_domain or dataset.test_domains
            row = Row(
                label=self.label,
                n_training=n_training,
                recipe=self._recipe(table),
                rule_settings=self.plan.rule_settings,
                selection=sweep.selection and sweep.rules,
                position=self.position,
                baseline=sweep.baseline,
                split="fixed" if has_own_targets and sweep.split == "leave_one_out" else sweep.split,
            )
            self._rows[table.key, n_training] = row, as_labels(row)
        return self._rows[table.key, n_training]

    def _recipe(self, table: Protocol) -> Recipe:
        sweep, search = self.plan.sweep, self.search
        of_the_table = network_of(dict.fromkeys(search.space)).keys() - search.stated_by_row

        def values(name: str) -> list[Any]:
            return [table.network[name]] if name in of_the_table else search.possible(name)

        checksums = {
            backbone: checksum
            for backbone, pretrained in product(values("backbone"), sorted(values("pretrained")))
            if (checksum := self.plan.weights(backbone, pretrained))
        }
        described: dict[str, Any] = {
            part: {name: value for name, value in own.items() if name not in of_the_table}
            for part, own in search.describe().items()
        }
        corruption = {"corruption": sweep.corruption}
        return Recipe(
            protocol=Protocol.parse({name: getattr(table, name) for name in Protocol.model_fields} | corruption),
            algorithm=self.algorithm,
            revision=self.kind.revision,
            code=self.code,
            weights=checksums,
            steps=None if self.steps == table.steps else self.steps,
            pruning=sweep.prune and self._pruning(),
            repeats=sweep.repeats,
            seed=sweep.seed,
            score_training_splits=sweep.score_training_splits,
            **described,
        )

    def _pruning(self) -> dict[str, Any]:
        sweep, settings = self.plan.sweep, self.plan.rule_settings.model_dump(exclude_defaults=True)
        return {"draws": [sweep.n_hparams_from, self.search.size], "rules": sorted(sweep.rules), **settings}


def rows_of(plan: DatasetPlan) -> list[RowPlan]:
    sweep = plan.sweep
    plain = [RowPlan(plan, name, RowSettings(algorithm=name)) for name in sweep.plain_algorithms]
    return plain + [RowPlan(plan, label, own, at) for at, (label, own) in enumerate(sweep.rows.items(), start=1)]


def as_labels(row: Label) -> Labels:
    return {row.file_name: row.model_dump()}
