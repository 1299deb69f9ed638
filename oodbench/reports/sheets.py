"""Runs that may share a table, and what each rule picks in each of its cells."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from oodbench.datasets.base import Caution
from oodbench.reports.cells import Cell, Column, Outcome, gaps_of, listed
from oodbench.results.collection import Collection, Group
from oodbench.results.posthoc import AS_TRAINED
from oodbench.results.predictions import Unavailable
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import PosthocRow
from oodbench.results.records import Run
from oodbench.results.rules import RULES

POOLED = "all algorithms"


class Sheet:
    """The groups of one table: one protocol, and equally many training domains."""

    def __init__(self, groups: Sequence[Group], posthoc_rows: Mapping[str, PosthocRow]) -> None:
        self.groups, self.posthoc_rows = groups, posthoc_rows
        self.protocol: Protocol = groups[0].protocol
        self.corruption = self.protocol.corruption
        """Where there is one, the runs' own test figures are of clean images, and must not be shown."""
        self.title = self.protocol.dataset + f" with {self.corruption}" * bool(self.corruption)
        self._groups = {(g.label, Column(g.place.train_envs, g.target), g.place.trial_seed): g for g in groups}
        self.recipes = {group.label: group.row.recipe for group in groups}
        self.rule_settings = {group.label: group.rule_settings for group in groups}
        self._rows = {group.label: group.row for group in groups}
        self.rows = sorted(self._rows, key=lambda label: (self._rows[label].position, label != "ERM", label))
        """Their labels."""
        self.metrics = list(dict.fromkeys(self.rule_settings[row].metric for row in self.rows))
        """Those that its rows are selected by."""
        self.trials = sorted({group.place.trial_seed for group in groups})
        columns = {column for _, column, _ in self._groups}
        self.has_targets = groups[0].target is not None
        n_training, sources = len(groups[0].place.train_envs), {column.train_envs for column in columns}
        leaves_one = n_training + 1 + len(self.protocol.validation_envs) == len(self.protocol.domains)
        self.is_leave_one_out = leaves_one and any(row.split != "fixed" for row in self._rows.values())
        self.by_target = leaves_one or (len(sources) == 1 and n_training > 1)
        """The test domain alone names a column."""
        self.columns = sorted(columns, key=(lambda column: column.target or 0) if self.by_target else None)
        self.tested_elsewhere: set[str] = set()
        """The domains that other tables of its dataset test on."""
        self._all_draws: dict[str, set[int]] = defaultdict(set)
        for group in groups:
            self._all_draws[group.label].update(_draws(group))
        self._cells: dict[tuple[str, str, str | None, Column, str], Cell] = {}

    def runs(self, row: str) -> list[Run]:
        return [run for group in self.groups if group.label == row for run in group.runs]

    def train_domains(self, column: Column, separator: str = ";") -> str:
        return separator.join(self.protocol.domains[env] for env in column.train_envs)

    def test_domain(self, column: Column) -> str:
        return "" if column.target is None else self.protocol.domains[column.target]

    def label(self, column: Column) -> str:
        if column.target is None:
            return "Validation"
        return f"{self.train_domains(column, '+')} → " * (not self.by_target) + self.test_domain(column)

    @cached_property
    def absent_targets(self) -> list[str]:
        """The domains that a leave-one-out table should have and does not."""
        names = self.protocol.domains
        if not self.is_leave_one_out or len(self.columns[0].train_envs) == 1:
            return []
        accounted_for = {*(column.target for column in self.columns), *self.protocol.validation_envs}
        return [name for env, name in enumerate(names) if env not in accounted_for]

    @cached_property
    def baseline(self) -> str | None:
        """The row that most rows' launches named as one."""
        named = Counter(self._rows[row].baseline for row in self.rows if self._rows[row].baseline in self._rows)
        return max(named, key=named.__getitem__, default=None)

    @cached_property
    def cautions(self) -> list[Caution]:
        """Each launch records those that concern its own cells."""
        protocols = {id(own): own for g in self.groups for own in [g.protocol, *(run.protocol for run in g.runs)]}
        found = (caution for protocol in protocols.values() for caution in protocol.cautions)
        return list(dict.fromkeys(found))

    @cached_property
    def networks(self) -> dict[str, list[dict[str, Any]]]:
        """By row. A search over backbones gives it several."""
        found = {
            row: list({run.protocol.key: run.protocol.network for run in self.runs(row)}.values()) for row in self.rows
        }
        return {row: own or [self.protocol.network | self.recipes[row].hparams] for row, own in found.items()}

    def variants(self, rule: str, row: str | None = None) -> list[str]:
        """The labels of the post-hoc rows that were launched for this rule, and if one is given for this row."""
        return sorted(
            label
            for label, posthoc in self.posthoc_rows.items()
            if rule in posthoc.rules and label != AS_TRAINED
            if row is None or not posthoc.only or self._rows[row].label in posthoc.only
        )

    def is_dsi(self, variant: str | None) -> bool:
        return variant in self.posthoc_rows and self.posthoc_rows[str(variant)].method == "dsi"

    def group(self, row: str, column: Column, trial: int) -> Group | None:
        if row != POOLED:
            return self._groups.get((row, column, trial))
        groups = [group for name in self.rows if (group := self.group(name, column, trial))]
        return Group.pool(groups) if groups else None

    def cell(self, rule: str, row: str, variant: str | None, column: Column, metric: str = "accuracy") -> Cell:
        """The rule picks by the row's own metric, whichever is shown."""
        key = (rule, row, variant, column, metric)
        if key not in self._cells:
            if metric != "accuracy":
                cell = self.cell(rule, row, variant, column).measured(metric)
            elif variant is not None:
                name = "DSI" if self.is_dsi(variant) else variant
                cell = self.cell(rule, row, None, column).with_posthoc(rule, variant, name)
            else:
                cell = self._base_cell(rule, row, column)
                cell = cell.with_posthoc(rule, AS_TRAINED, "the corrupted test") if self.corruption else cell
            self._cells[key] = cell
        return self._cells[key]

    def _uneven_search(self, row: str, group: Group | None) -> list[str]:
        """How a cell's candidates differ from the algorithm's others. It needs no plan, so it covers DomainBed too."""
        if group is None:
            return ["no run"]
        draws = _draws(group)
        gaps = []
        if (absent := self._all_draws[row] - set(draws)) and not group.row.recipe.pruning:
            gaps.append(f"no run of draw {listed(absent)}")
        if repeated := [draw for draw, count in Counter(draws).items() if count > 1]:
            gaps.append(f"several runs of draw {listed(repeated)} were candidates")
        return gaps

    def _base_cell(self, rule: str, row: str, column: Column) -> Cell:
        cell, reasons = Cell(), defaultdict(list)
        for trial in self.trials:
            for name in self.rows if row == POOLED else [row]:
                for gap in self._uneven_search(name, self.group(name, column, trial)):
                    reasons[f"{name}: {gap}" if row == POOLED else gap].append(trial)
            group = self.group(row, column, trial)
            if group is None:
                continue
            auxiliary_counts = RULES[rule].reads_auxiliary_runs
            missing = [entry.hparams_seed for entry in group.missing if auxiliary_counts or not entry.auxiliary]
            diverged = [
                run.slot.hparams_seed
                for run in group.runs
                if run.diverged and (auxiliary_counts or not run.slot.auxiliary)
            ]
            if missing:
                reasons[f"unfinished or failed: draw {listed(missing)}"].append(trial)
            if diverged:
                reasons[f"diverged: draw {listed(diverged)}"].append(trial)
            try:
                pick = group.pick(rule)
            except Unavailable as error:
                reasons[f"a run cannot be scored by {group.rule_settings.metric}: {error}"].append(trial)
                continue
            if pick:
                accuracy = 100 * pick.test_value("accuracy", column.target)
                cell.add(trial, Outcome(accuracy, pick, group), accuracy)
            elif not missing:
                reasons[group.why_no_pick(rule)].append(trial)
        cell.gaps = gaps_of(reasons)
        if row != POOLED and len({r.precision for o in cell.outcomes.values() for r in o.group.runs}) > 1:
            cell.gaps.append("some runs were in bf16 and others in fp32")
        return cell


def _draws(group: Group) -> list[int]:
    finished = [run.slot.hparams_seed for run in group.runs if not run.slot.auxiliary]
    return [*finished, *({entry.hparams_seed for entry in group.missing if not entry.auxiliary} - set(finished))]


def make_sheets(collection: Collection) -> list[Sheet]:
    grouped = defaultdict(list)
    for group in collection.groups:
        grouped[group.protocol.dataset, group.row.table.protocol, -group.row.n_training].append(group)
    tables = (grouped[key] for key in sorted(grouped))
    sheets = [Sheet(groups, collection.posthoc_rows.get(groups[0].row.table, {})) for groups in tables]
    for dataset, count in Counter(sheet.protocol.dataset for sheet in sheets).items():
        if count > 1:
            _tell_apart([sheet for sheet in sheets if sheet.protocol.dataset == dataset])
    return sheets


def _tell_apart(sheets: list[Sheet]) -> None:
    """Put in each title what differs between the protocols of one dataset."""
    facts = [
        {
            "harness": sheet.protocol.harness,
            **sheet.protocol.network,
            "training domains": len(sheet.columns[0].train_envs),
            **sheet.protocol.model_dump(include={"steps"}),
            **sheet.protocol.model_dump(exclude={"network", "domains", "differences", "cautions", "corruption"}),
        }
        for sheet in sheets
    ]
    for sheet, own in zip(sheets, facts, strict=True):
        peers = [other for other in facts if other["harness"] == own["harness"]]
        differing = [key for key in own if any(other.get(key) != own[key] for other in peers)]
        shown = ["harness"] * (len(peers) < len(facts)) + differing
        sheet.title += f" ({', '.join(f'{key} {own[key]}' for key in shown)})" * bool(shown)
        sheet.tested_elsewhere = {other.test_domain(column) for other in sheets for column in other.columns}
