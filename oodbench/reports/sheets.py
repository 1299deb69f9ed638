"""Runs that may share a table, and the accuracy that each rule gives in each of its cells."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from oodbench.results.collection import Collection, Group
from oodbench.results.posthoc import Applied, Tried
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import PosthocRow
from oodbench.results.records import Run
from oodbench.results.rules import RULES, Candidate

POOLED = "all algorithms"
_MAX_LISTED = 4
_BASE_TOLERANCE = 0.01


class Column(NamedTuple):
    train_envs: tuple[int, ...]
    target: int


class Outcome(NamedTuple):
    """One trial's result."""

    accuracy: float
    """In percent."""
    pick: Candidate
    group: Group
    applied: Applied | None = None
    tried: Tried | None = None
    """The post-hoc setting that the rule chose."""


@dataclass
class Cell:
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    """Whatever is missing from it."""

    @property
    def accuracies(self) -> dict[int, float]:
        return {trial: outcome.accuracy for trial, outcome in self.outcomes.items()}


class Spread(NamedTuple):
    mean: float
    std: float | None
    stderr: float | None

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        """With DomainBed's divisor n. One value has no spread."""
        numbers = list(values)
        mean = fmean(numbers)
        if len(numbers) == 1:
            return cls(mean, None, None)
        std = math.sqrt(fmean((number - mean) ** 2 for number in numbers))
        return cls(mean, std, std / math.sqrt(len(numbers)))


class Sheet:
    """The groups of one table: one protocol, and equally many training domains."""

    def __init__(self, groups: Sequence[Group], posthoc_rows: Mapping[str, PosthocRow]) -> None:
        self.groups, self.posthoc_rows = groups, posthoc_rows
        self.protocol: Protocol = groups[0].protocol
        self.title = self.protocol.dataset
        self._groups = {(g.label, Column(g.place.train_envs, g.target), g.place.trial_seed): g for g in groups}
        self.recipes = {group.label: group.row.recipe for group in groups}
        self.rule_settings = {group.label: group.rule_settings for group in groups}
        positions = {group.label: group.row.position for group in groups}
        self.rows = sorted(positions, key=lambda label: (positions[label], label != "ERM", label))
        """Their labels."""
        self.trials = sorted({group.place.trial_seed for group in groups})
        columns = {column for _, column, _ in self._groups}
        # Leave-one-out, or a dataset with one fixed split: the target alone names a column.
        n_training, n_domains = len(groups[0].place.train_envs), len(self.protocol.domains)
        self.by_target = n_training + 1 == n_domains or (len(columns) == 1 and n_training > 1)
        self.columns = sorted(columns, key=(lambda column: column.target) if self.by_target else None)
        self._all_draws: dict[str, set[int]] = defaultdict(set)
        for group in groups:
            self._all_draws[group.label].update(_draws(group))
        self._cells: dict[tuple[str, str, str | None, Column], Cell] = {}

    def runs(self, row: str) -> list[Run]:
        return [run for group in self.groups if group.label == row for run in group.runs]

    def label(self, column: Column) -> str:
        names = self.protocol.domains
        sources = "+".join(names[env] for env in column.train_envs)
        return names[column.target] if self.by_target else f"{sources} → {names[column.target]}"

    @property
    def absent_targets(self) -> list[str]:
        """The domains that a leave-one-out table should have and does not."""
        names = self.protocol.domains
        if len(self.columns[0].train_envs) + 1 != len(names) or len(names) == 2:
            return []
        return [name for env, name in enumerate(names) if env not in {column.target for column in self.columns}]

    def variants(self, rule: str) -> list[str]:
        """The labels of the post-hoc rows that were launched for this rule."""
        return sorted(label for label, posthoc in self.posthoc_rows.items() if rule in posthoc.rules)

    def is_dsi(self, variant: str | None) -> bool:
        return variant in self.posthoc_rows and self.posthoc_rows[str(variant)].method == "dsi"

    def group(self, row: str, column: Column, trial: int) -> Group | None:
        if row != POOLED:
            return self._groups.get((row, column, trial))
        groups = [group for name in self.rows if (group := self.group(name, column, trial))]
        if not groups:
            return None
        runs = list({run.id: run for group in groups for run in group.runs}.values())
        return replace(groups[0], runs=runs, missing=[slot for group in groups for slot in group.missing], posthoc={})

    def cell(self, rule: str, row: str, variant: str | None, column: Column) -> Cell:
        key = (rule, row, variant, column)
        if key not in self._cells:
            if variant is None:
                self._cells[key] = self._base_cell(rule, row, column)
            else:
                name = "DSI" if self.is_dsi(variant) else variant
                self._cells[key] = _with_posthoc(self.cell(rule, row, None, column), rule, variant, name)
        return self._cells[key]

    def _uneven_search(self, row: str, group: Group | None) -> list[str]:
        """How a cell's candidates differ from the algorithm's others. It needs no plan, so it covers DomainBed too."""
        if group is None:
            return ["no run"]
        draws = _draws(group)
        gaps = []
        if absent := self._all_draws[row] - set(draws):
            gaps.append(f"no run of draw {_listed(absent)}")
        if repeated := [draw for draw, count in Counter(draws).items() if count > 1]:
            gaps.append(f"several runs of draw {_listed(repeated)} were candidates")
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
                reasons[f"unfinished or failed: draw {_listed(missing)}"].append(trial)
            if diverged:
                reasons[f"diverged: draw {_listed(diverged)}"].append(trial)
            if pick := group.pick(rule):
                cell.outcomes[trial] = Outcome(100 * pick.test_accuracy(column.target), pick, group)
            elif not missing:
                reasons[RULES[rule].no_candidate].append(trial)
        cell.gaps = _gaps(reasons)
        if row != POOLED and len({r.precision for o in cell.outcomes.values() for r in o.group.runs}) > 1:
            cell.gaps.append("some runs were in bf16 and others in fp32")
        return cell


def _draws(group: Group) -> list[int]:
    finished = [run.slot.hparams_seed for run in group.runs if not run.slot.auxiliary]
    return [*finished, *({entry.hparams_seed for entry in group.missing if not entry.auxiliary} - set(finished))]


def _with_posthoc(base: Cell, rule: str, variant: str, name: str) -> Cell:
    cell, reasons = Cell(), defaultdict(list)
    for trial, outcome in base.outcomes.items():
        if (found := outcome.group.applied(rule, variant)) is None:
            lack = "run on the checkpoint that the rule picks" if variant in outcome.group.posthoc else "finished"
            reasons[f"{name} has not {lack}"].append(trial)
            continue
        applied, tried = found
        cell.outcomes[trial] = outcome._replace(accuracy=100 * tried.test.accuracy, applied=applied, tried=tried)
        if abs(tried.test.base_accuracy - outcome.accuracy / 100) > _BASE_TOLERANCE:
            reasons[f"the checkpoint scored differently in the {name} job than in training"].append(trial)
    cell.gaps = [*base.gaps, *_gaps(reasons)]
    return cell


def _gaps(trials_by_reason: dict[str, list[int]]) -> list[str]:
    return [f"{reason} (trial {_listed(trials)})" for reason, trials in trials_by_reason.items()]


def _listed(numbers: Iterable[int]) -> str:
    distinct = sorted(set(numbers))
    more = f" and {len(distinct) - _MAX_LISTED} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(map(str, distinct[:_MAX_LISTED])) + more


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
            **sheet.protocol.model_dump(exclude={"network", "domains", "differences"}),
        }
        for sheet in sheets
    ]
    for sheet, own in zip(sheets, facts, strict=True):
        peers = [other for other in facts if other["harness"] == own["harness"]]
        differing = [key for key in own if any(other.get(key) != own[key] for other in peers)]
        shown = ["harness"] * (len(peers) < len(facts)) + differing
        sheet.title += f" ({', '.join(f'{key} {own[key]}' for key in shown)})"
