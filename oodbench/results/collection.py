"""Everything that a results folder holds, grouped by the row, cell and trial that it belongs to."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.results.halving import Decision, decisions_by_recipe
from oodbench.results.imported import VALIDATION_DOMAIN, Imported, picked_by, relabelled, was_replaced
from oodbench.results.launches import Launches
from oodbench.results.posthoc import Applied, Tried, read_all_applied
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import PosthocRow, Row, RuleSettings, TableKey
from oodbench.results.records import Run, Slot, read_runs
from oodbench.results.rules import RULES, Candidate, best_of_each_run, candidates, select


class Place(NamedTuple):
    """A cell and trial within a row."""

    train_envs: tuple[int, ...]
    target: int | None
    """None where the runs train on all domains, and so have only validation figures."""
    trial_seed: int


@dataclass
class Group:
    """One row's candidates for one cell and trial. They all have the row's recipe."""

    label: str
    """The row's, told apart from others of that label."""
    row: Row
    place: Place
    rule_settings: RuleSettings
    runs: list[Run] = field(default_factory=list)
    missing: list[Slot] = field(default_factory=list)
    posthoc: dict[str, list[Applied]] = field(default_factory=dict)
    """By the post-hoc row's label: what was made from any of these runs."""
    decisions: Sequence[Decision] = ()
    """Successive halving's, if the row is pruned."""
    pooled: Sequence[Group] = ()
    """The rows' own groups, if this one pools several."""

    @classmethod
    def pool(cls, groups: Sequence[Group]) -> Group:
        runs, missing = _distinct(group.runs for group in groups), [slot for group in groups for slot in group.missing]
        return replace(groups[0], runs=runs, missing=missing, pooled=groups)

    @property
    def protocol(self) -> Protocol:
        return self.row.recipe.protocol

    @property
    def target(self) -> int | None:
        return self.place.target

    @property
    def train_domains(self) -> list[str]:
        return [self.protocol.domains[env] for env in self.place.train_envs]

    def contenders(self, rule: str) -> list[Run]:
        """The runs that the rule picks among. Pruning leaves each rule its own."""
        if self.pooled:
            return _distinct(group.contenders(rule) for group in self.pooled)
        barred = {key for decision in self.decisions for key in decision.barred(rule, self.target)}
        return [run for run in self.runs if run.id not in barred]

    def candidates(self, rule: str) -> list[Candidate]:
        return candidates(self.checkpoint_rule(rule), self.contenders(rule), self.target, self.rule_settings)

    def why_no_pick(self, rule: str) -> str:
        if self.runs and not self.contenders(rule):
            return "the search was pruned by the test domain's labels alone; launch with this rule too"
        return RULES[rule].no_candidate

    def checkpoint_rule(self, rule: str) -> str:
        """The rule itself, unless its only results are format 1's, whose checkpoints another rule picked."""
        pickers = {picked_by(a) or rule for own in self.posthoc.values() for a in own if rule in a.rules}
        return rule if rule != VALIDATION_DOMAIN or rule in pickers else min(pickers, default=rule)

    def pick(self, rule: str) -> Candidate | None:
        return select(self.candidates(rule))

    def applied(self, rule: str, variant: str) -> tuple[Applied, Tried] | None:
        """None unless the method ran on exactly the models that the rule picks now."""
        ranked = best_of_each_run(self.candidates(rule))
        # Rules may agree on the models, and the rule's own job comes first.
        for applied in sorted(self.posthoc.get(variant, ()), key=lambda applied: rule not in applied.rules):
            if applied.was_made_from(ranked) and (chosen := applied.chosen(rule, self.rule_settings.metric)):
                return applied, chosen
        return None


@dataclass
class Collection:
    root: Path
    groups: list[Group]
    posthoc_rows: dict[TableKey, dict[str, PosthocRow]]
    """By table, then by label."""
    last_protocols: set[str]
    """The table keys of the last launch's protocols."""
    notes: list[str]
    """About the folder as a whole."""

    @property
    def runs(self) -> list[Run]:
        """The finished runs that some row shows."""
        return _distinct(group.runs for group in self.groups)

    @classmethod
    def read(cls, root: Path, every_recipe: bool = False, rule_settings: Mapping[str, Any] = {}) -> Collection:
        """`rule_settings` override those that the rows were launched with."""
        if not root.is_dir():
            raise UserError(f"the folder {root} does not exist")
        launches, imported = Launches.load(root), Imported(root)
        runs, notes = read_runs(root)
        rows, by_recipe = _rows_and_runs(runs, launches, imported)
        expected = imported.runs | launches.runs
        last_protocols = {launches.rows[key].table.protocol for key in launches.last} or imported.last_protocols()
        # A protocol that was given up before any result should not haunt the tables.
        alive = last_protocols | {row.table.protocol for run in runs if run.finished for row in run.rows}
        rows = [row for row in rows if row.table.protocol in alive or row.key not in launches.rows]

        groups, decisions = [], decisions_by_recipe(root)
        for label, row in _shown(rows, launches.rows, every_recipe):
            settings = RuleSettings.parse({**row.rule_settings.model_dump(), **rule_settings})
            own, wanted = by_recipe[row.recipe.key], expected.get(row.key)
            decided = decisions.get(row.recipe.key, ())
            if row.recipe.pruning:
                own, wanted = _survivors(own, wanted, decided)
            groups += [replace(group, decisions=decided) for group in _groups(label, row, settings, own, wanted)]
        if not groups:
            raise UserError(_why_empty(root, runs, notes))
        collection = cls(root, groups, {}, last_protocols, notes)
        shown = {run.id for run in collection.runs}
        served = (run for run in runs if run.finished and not run.slot.auxiliary)
        collection._note_left_out({run.id for run in served} - shown, "run", "hyperparameters or code")
        collection._add_posthoc({run.id: run for run in runs}, launches, imported, every_recipe)
        return collection

    def _add_posthoc(self, runs: Mapping[str, Run], launches: Launches, imported: Imported, every_recipe: bool) -> None:
        found, notes = read_all_applied(self.root)
        self.notes += notes
        rows: list[PosthocRow] = []
        results: dict[tuple[str, str, int | None], list[Applied]] = defaultdict(list)
        for applied in found:
            own, run_id = applied.rows, applied.members[0].run_id
            if applied.format_version == 1 and run_id in runs:
                applied = relabelled(applied, runs[run_id].protocol)
                own = [*own, imported.posthoc_row_of(applied, runs[run_id])]
            rows += own
            for recipe in {row.recipe for row in own}:
                results[recipe, run_id, applied.target].append(applied)
        merged: dict[str, PosthocRow] = {}
        for row in [*imported.posthoc_rows.values(), *rows, *launches.posthoc_rows.values()]:
            rules = list(dict.fromkeys([*merged.get(row.key, row).rules, *row.rules]))
            merged[row.key] = row.model_copy(update={"rules": rules})
        for label, row in _shown(merged.values(), launches.posthoc_rows, every_recipe):
            self.posthoc_rows.setdefault(row.table, {})[label] = row
        left_out = {str(applied.folder) for applied in found}
        for group in self.groups:
            for label, row in self.posthoc_rows.get(group.row.table, {}).items():
                if own_results := [
                    a for run in group.runs for a in results.get((row.recipe, run.id, group.target), ())
                ]:
                    group.posthoc[label] = own_results
                    left_out -= {str(applied.folder) for applied in own_results}
        self._note_left_out(left_out, "post-hoc result", "settings or runs")
        self._show_relabelled()

    def _show_relabelled(self) -> None:
        for group in self.groups:
            if (rule := group.checkpoint_rule(VALIDATION_DOMAIN)) == VALIDATION_DOMAIN:
                continue
            if group.row.selection:
                group.row = group.row.model_copy(update={"selection": [*group.row.selection, VALIDATION_DOMAIN]})
            note = (
                f"In these {group.protocol.dataset} results, stored by oodbench 0.1, {VALIDATION_DOMAIN} chose only"
                f" DSI's settings; the {rule} rule picked the checkpoints."
            )
            self.notes += [note] * (note not in self.notes)

    def _note_left_out(self, results: set[str], noun: str, changed: str) -> None:
        if results:
            self.notes.append(
                f"Left out {counted(len(results), noun)} that a later launch replaced with other {changed};"
                " --all shows every recipe."
            )


def _distinct(lists: Iterable[Sequence[Run]]) -> list[Run]:
    return list({run.id: run for runs in lists for run in runs}.values())


def _rows_and_runs(
    runs: Sequence[Run], launches: Launches, imported: Imported
) -> tuple[list[Row], dict[str, dict[str, Run]]]:
    """Every row that the folder knows of, and by recipe key its runs by id."""
    rows: dict[str, Row] = {}
    by_recipe: dict[str, dict[str, Run]] = defaultdict(dict)
    # Of two copies of one run, the finished one comes last and stays.
    for run in sorted(runs, key=lambda run: run.finished):
        for row in run.rows if run.format_version > 1 else [*run.rows, imported.row_of(run)]:
            rows[row.key] = row
            by_recipe[row.recipe.key][run.id] = run
    return list((imported.rows | rows | launches.rows).values()), by_recipe


def _shown[AnyRow: (Row, PosthocRow)](
    rows: Iterable[AnyRow], launched: Iterable[str], every_recipe: bool
) -> list[tuple[str, AnyRow]]:
    """Of the rows with one label, the last launched; all of them where that is unknown. Each with a distinct label."""
    order = {key: number for number, key in enumerate(launched, start=1)}
    rivals: dict[tuple[TableKey, str], list[AnyRow]] = defaultdict(list)
    for row in rows:
        rivals[row.table, row.label].append(row)
    shown = []
    for own in rivals.values():
        own.sort(key=lambda row: (-order.get(row.key, 0), was_replaced(row), row.key))
        if not every_recipe:
            own = own[:1] if own[0].key in order else [row for row in own if not was_replaced(row)]
        shown += [(f"{row.label} ({row.key[:6]})" if len(own) > 1 else row.label, row) for row in own]
    return shown


def _survivors(
    runs: Mapping[str, Run], expected: Mapping[str, Slot] | None, decisions: Sequence[Decision]
) -> tuple[dict[str, Run], dict[str, Slot]]:
    """A pruned draw is no candidate, even if a launch without pruning has finished it. An undecided one is missing."""
    survivors = {key for decision in decisions for key in decision.survivors}
    pruned = {key for decision in decisions for key in decision.pruned}
    slots = {key: run.slot for key, run in runs.items()} if expected is None else expected
    return {key: runs[key] for key in runs if key in survivors}, {key: slots[key] for key in slots if key not in pruned}


def places_of(slot: Slot) -> list[Place]:
    if not slot.auxiliary:
        return [Place(slot.train_envs, target, slot.trial_seed) for target in slot.test_envs or [None]]
    # It scores the run that trains on its other held-out domain too.
    domains = {*slot.train_envs, *slot.test_envs}
    return [Place(tuple(sorted(domains - {target})), target, slot.trial_seed) for target in slot.test_envs]


def _groups(
    label: str, row: Row, settings: RuleSettings, runs: Mapping[str, Run], expected: Mapping[str, Slot] | None
) -> list[Group]:
    if expected is None:
        expected = {key: run.slot for key, run in runs.items() if not run.finished}
    finished = {key: run for key, run in runs.items() if run.finished}
    slots: dict[Place, dict[str, Slot]] = defaultdict(dict)
    for key, slot in ({key: run.slot for key, run in finished.items()} | dict(expected)).items():
        for place in places_of(slot) if slot.n_training == row.n_training else ():
            slots[place][key] = slot
    groups, recency = [], {key: number for number, key in enumerate(expected, start=1)}
    for place, own in sorted(slots.items()):
        # A run's seed depends on all the domains that it is tested on, so only runs that agree on them compete.
        tested = [(recency.get(key, 0), len(s.test_envs), s.test_envs) for key, s in own.items() if not s.auxiliary]
        if tested:
            *_, test_envs = max(tested)
            keys = [key for key, slot in own.items() if slot.auxiliary or slot.test_envs == test_envs]
            present = [finished[key] for key in keys if key in finished]
            groups.append(Group(label, row, place, settings, present, [own[k] for k in keys if k not in finished]))
    return groups


def _why_empty(root: Path, runs: Sequence[Run], notes: Sequence[str]) -> str:
    if runs:
        return f"{root} holds only runs with two held-out domains, which just serve the leave_one_out rule"
    sweeps = sorted(str(path.parent) for path in root.glob(f"*/{layout.SWEEP}"))
    return (
        notes[0]
        if notes
        else f"{root} holds no runs" + f"; give one of the sweeps in it: {', '.join(sweeps)}" * bool(sweeps)
    )
