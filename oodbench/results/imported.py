"""Rows for results that stored none: format 1's and DomainBed's. Their folders are read, never changed.

Format 1 kept a digest of each algorithm's search in `sweep/expected.json` and in `job.json`. Such
runs get that digest as their recipe.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from oodbench.core import layout
from oodbench.core.files import read_json
from oodbench.results.launches import as_slot
from oodbench.results.posthoc import Applied, Tried
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Damaged, PosthocRow, Recipe, Row, RuleSettings
from oodbench.results.records import Run, Slot, parse_protocol

EXPECTED = layout.SWEEP / "expected.json"
VALIDATION_DOMAIN = "validation_domain"
_REPLACED = "replaced "


class Imported:
    def __init__(self, root: Path) -> None:
        self._root = root
        try:
            saved = from_json((root / EXPECTED).read_bytes()) if (root / EXPECTED).exists() else {}
        except ValueError:
            raise Damaged(f"{root / EXPECTED} is damaged; delete it and launch the sweep again") from None
        self._selection, self._rule_settings = saved.get("selection"), RuleSettings(**saved.get("rule_settings", {}))
        self._superseded = set(saved.get("superseded", ()))
        self._searches: dict[str, str] = {}
        self._rows: dict[tuple[str, str, int, str], Row] = {}
        self.runs: dict[str, dict[str, Slot]] = {}
        """As in `Launches`."""
        self.posthoc_rows: dict[str, PosthocRow] = {}
        for key, entry in saved.get("entries", {}).items():
            place, draw, auxiliary, _split, search, variant, _target, rules = entry
            protocol_key, algorithm, train_envs, test_envs, trial_seed = place
            protocol = parse_protocol(saved["protocols"][protocol_key])
            slot = as_slot(train_envs, test_envs, trial_seed, draw, auxiliary)
            search = self._searches[key] = search or ""
            if variant is None:
                self.runs.setdefault(self._row(protocol, algorithm, slot, search).key, {})[key] = slot
            else:
                row = _dsi_row(variant, protocol, slot, search, rules)
                self.posthoc_rows[row.key] = row

    @property
    def rows(self) -> dict[str, Row]:
        return {row.key: row for row in self._rows.values()}

    def row_of(self, run: Run) -> Row:
        search = self._search(run.folder.name, run.folder) if run.format_version else run.stated_hparams
        return self._row(run.protocol, run.algorithm, run.slot, search)

    def posthoc_row_of(self, applied: Applied, run: Run) -> PosthocRow:
        search = self._search(layout.job_key("dsi", applied.folder.name), applied.folder)
        rules = applied.record["rules"]
        is_relabelled = run.protocol.validation_domain and len(applied.tried) > 1 and rules != ["oracle"]
        if is_relabelled:
            rules = [VALIDATION_DOMAIN, *(rule for rule in rules if rule == "oracle")]
        row = _dsi_row(applied.record["variant"], run.protocol, run.slot, search, rules)
        if is_relabelled:
            self.posthoc_rows[row.key] = row
        return row

    def last_protocols(self) -> set[str]:
        """The table keys of the last launch, if format 1 made it."""
        with suppress(FileNotFoundError, ValueError):
            plan = from_json((self._root / layout.PLAN).read_bytes())
            if "format_version" not in plan:
                specs = (job["spec"] for job in plan["jobs"] if job["stage"] == "train")
                return {parse_protocol(spec["protocol"]).table_key for spec in specs}
        return set()

    def _search(self, key: str, folder: Path) -> str:
        search = self._searches.get(key) or job_spec(folder).get("search", "")
        return _REPLACED * (key in self._superseded) + search

    def _row(self, protocol: Protocol, algorithm: str, slot: Slot, search: str) -> Row:
        key = (protocol.key, algorithm, slot.n_training, search)
        if key not in self._rows:
            self._rows[key] = Row(
                label=algorithm,
                n_training=slot.n_training,
                recipe=Recipe(protocol=protocol, algorithm=algorithm, imported=search),
                rule_settings=self._rule_settings,
                selection=self._selection,
            )
        return self._rows[key]


def relabelled(applied: Applied, protocol: Protocol) -> Applied:
    """Where a dataset has a validation domain, format 1 chose DSI's settings on it, whatever the rule was called."""
    if applied.format_version > 1 or not protocol.validation_domain or "validation" not in applied.tried[0].parts:
        return applied
    tried = [
        Tried(setting, {VALIDATION_DOMAIN if part == "validation" else part: own for part, own in parts.items()})
        for setting, parts in applied.tried
    ]
    first = next(rule for rule in applied.record["rules"] if rule != "oracle")
    rules = [VALIDATION_DOMAIN] * (first in applied.rules) + ["oracle"] * ("oracle" in applied.rules)
    return replace(applied, rules=rules, tried=tried, entry=applied.entry | {"picked_by": first})


def picked_by(applied: Applied) -> str | None:
    """The rule that picked a relabelled result's checkpoint."""
    return applied.entry.get("picked_by")


def was_replaced(row: Row | PosthocRow) -> bool:
    """By a later launch of format 1."""
    return (row.recipe if isinstance(row, PosthocRow) else row.recipe.imported or "").startswith(_REPLACED)


def job_spec(folder: Path) -> dict[str, Any]:
    return read_json(folder / layout.JOB)["spec"] if (folder / layout.JOB).exists() else {}


def _dsi_row(name: str, protocol: Protocol, slot: Slot, search: str, rules: list[str]) -> PosthocRow:
    recipe = f"{search} {name}"  # The name is all that tells variants apart where the search is not known.
    return PosthocRow(
        label=name, n_training=slot.n_training, protocol=protocol.table_key, method="dsi", recipe=recipe, rules=rules
    )
