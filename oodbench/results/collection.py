"""Everything that a results folder holds, grouped by the table cell and trial that it belongs to."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.results.expected import Entry, Expected, as_slot
from oodbench.results.protocol import Protocol
from oodbench.results.records import Damaged, Run, Slot, check_version, parse_protocol, read_run
from oodbench.results.rules import Candidate, RuleSettings, candidates, select, select_dsi_setting


@dataclass(frozen=True)
class DSIRecord:
    folder: Path
    values: dict[str, Any]

    def model(self, rule: str, pick: Candidate) -> dict[str, Any] | None:
        """None unless DSI ran on exactly the checkpoint that the rule picks now."""
        for model in self.values["models"]:
            if rule in model["rules"] and (model["run_id"], model["step"]) == (pick.run.id, pick.record["step"]):
                return model
        return None

    def chosen(self, rule: str, pick: Candidate) -> dict[str, Any] | None:
        model = self.model(rule, pick)
        return model and select_dsi_setting(rule, model["results"])


@dataclass
class Group:
    """One algorithm's candidates for one target and trial."""

    slot: Slot
    target: int
    protocol: Protocol
    runs: list[Run] = field(default_factory=list)
    missing: list[Entry] = field(default_factory=list)
    dsi: dict[str, DSIRecord] = field(default_factory=dict)
    dsi_rules: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The rules that each variant was launched for, finished or not."""

    @property
    def train_domains(self) -> list[str]:
        return [self.protocol.domains[env] for env in self.slot.train_envs]

    def pick(self, rule: str, settings: RuleSettings) -> Candidate | None:
        return select(candidates(rule, self.runs, self.target, settings))


@dataclass
class Collection:
    root: Path
    groups: list[Group]
    runs: list[Run]
    selection: list[str] | None
    rule_settings: RuleSettings
    notes: list[str]
    """About the folder as a whole."""

    @classmethod
    def read(cls, root: Path) -> "Collection":
        if not root.is_dir():
            raise UserError(f"the folder {root} does not exist")
        expected = Expected.load(root)
        runs, unfinished, notes = _read_runs(root, set(expected.superseded))
        protocols = {key: parse_protocol(values)[1] for key, values in expected.protocols.items()}
        protocols |= {run.slot.protocol: run.protocol for run in [*runs, *unfinished]}
        finished = {run.id for run in runs}
        missing = [entry for key, entry in expected.entries.items() if entry.variant is None and key not in finished]
        missing += [
            Entry(run.slot, run.hparams_seed, run.auxiliary) for run in unfinished if run.id not in expected.entries
        ]
        groups = _group(runs, missing, protocols)
        if runs and not groups:
            raise UserError(
                f"{root} holds only runs with two held-out domains, which just serve the leave_one_out rule"
            )
        if not groups:
            raise UserError(notes[0] if notes else _no_runs(root))

        for entry in expected.entries.values():
            if entry.variant is not None and (group := groups.get(_group_slot(entry.slot, entry.target))):
                group.dsi_rules[entry.variant] = entry.rules
        # Of two results for one place, the one that a launch still expects comes last and stays.
        found = _read_dsi(root, set(expected.superseded), notes)
        for record in sorted(found, key=lambda record: layout.job_key("dsi", record.folder.name) in expected.entries):
            if group := groups.get(_group_slot(as_slot(record.values["slot"]), record.values["target"])):
                group.dsi[record.values["variant"]] = record
                group.dsi_rules[record.values["variant"]] = tuple(record.values["rules"])
        settings = RuleSettings(**expected.rule_settings)
        return cls(root, [groups[key] for key in sorted(groups)], runs, expected.selection, settings, notes)


def _no_runs(root: Path) -> str:
    sweeps = sorted(str(root / path.relative_to(root).parts[0]) for path in root.glob(f"*/{layout.EXPECTED}"))
    return f"{root} holds no runs" + f"; give one of the sweeps in it: {', '.join(sweeps)}" * bool(sweeps)


def _read_runs(root: Path, superseded: set[str]) -> tuple[list[Run], list[Run], list[str]]:
    """Finished runs, unfinished ones, and notes. The folder may itself be one run."""
    finished: dict[str, Run] = {}
    unfinished, notes, replaced = [], [], 0
    for folder in [root, *(root / name for name in sorted(os.listdir(root)))]:
        if not os.path.isfile(os.path.join(folder, layout.RESULTS)):
            continue
        if folder.name in superseded:
            replaced += 1
            continue
        # The marker is read first: a run that finishes meanwhile must not pass with half of its records.
        done = os.path.exists(os.path.join(folder, layout.DONE))
        try:
            run = read_run(folder)
        except Damaged as error:
            diverged = (folder / layout.DIVERGED).exists()
            notes.append(
                f"Left out {folder.name}, which diverged before any checkpoint." if diverged else f"Left out: {error}"
            )
            continue
        last_step = run.checkpoints[-1]["step"] + 1 if run.protocol.steps else None
        if done and not run.cut_short and (run.diverged or last_step == run.protocol.steps):
            finished[run.id] = run
        else:
            unfinished.append(run)
    if replaced:
        notes.append(_replaced_note(replaced, "run", "hyperparameters or code"))
    return list(finished.values()), unfinished, notes


def _read_dsi(root: Path, superseded: set[str], notes: list[str]) -> list[DSIRecord]:
    records, replaced = [], 0
    for path in sorted(root.glob(f"dsi/*/{layout.DSI_RESULTS}")):
        if layout.job_key("dsi", path.parent.name) in superseded:
            replaced += 1
            continue
        try:
            records.append(DSIRecord(path.parent, from_json(path.read_bytes())))
            check_version(records[-1].values, path)
        except ValueError:
            notes.append(f"Left out: {path} is damaged")
    if replaced:
        notes.append(_replaced_note(replaced, "DSI result", "settings or candidate runs"))
    return records


def _replaced_note(count: int, noun: str, changed: str) -> str:
    return f"Left out {counted(count, noun)} that a later launch replaced with other {changed}."


def _group_slot(slot: Slot, target: int | None) -> Slot:
    """What else a run was tested on makes no difference to one target."""
    return slot._replace(test_envs=() if target is None else (target,))


def _group(runs: list[Run], missing: list[Entry], protocols: dict[str, Protocol]) -> dict[Slot, Group]:
    groups: dict[Slot, Group] = {}
    members: list[Run | Entry] = [*runs, *missing]
    for member in members:
        for target in member.slot.test_envs:
            slot = _group_slot(member.slot, target)
            if member.auxiliary:
                # It scores the run that trains on its other held-out domain too.
                slot = slot._replace(train_envs=tuple(sorted({*slot.train_envs, *member.slot.test_envs} - {target})))
            if slot not in groups:
                groups[slot] = Group(slot, target, protocols[slot.protocol])
            if isinstance(member, Run):
                groups[slot].runs.append(member)
            else:
                groups[slot].missing.append(member)
    return {
        slot: group
        for slot, group in groups.items()
        if not all(run.auxiliary for run in group.runs) or not all(entry.auxiliary for entry in group.missing)
    }
