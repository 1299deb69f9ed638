"""Finding the run, step and DSI setting behind one cell of a finished sweep, without torch."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from oodbench.core.errors import UserError, unknown
from oodbench.core.wording import counted
from oodbench.datasets.base import name_key
from oodbench.results.collection import Collection, Group
from oodbench.results.last_launch import last_protocols
from oodbench.results.rules import RULES, Candidate, check_rule

log = logging.getLogger(__name__)

_FACETS: dict[str, Callable[[Group], tuple[int | None, str]]] = {
    "trial_seed": lambda group: (group.slot.trial_seed, str(group.slot.trial_seed)),
    "dataset": lambda group: (None, group.protocol.dataset),
    "algorithm": lambda group: (None, group.slot.algorithm),
    "test_domain": lambda group: (group.target, group.protocol.domains[group.target]),
    "train_domain": lambda group: (group.slot.train_envs[0], "+".join(group.train_domains)),
}
"""A group's number and name under each part of a query."""


class Query(NamedTuple):
    dsi: str | None
    selection: str
    dataset: str | None
    algorithm: str | None
    test_domain: int | str | None
    train_domain: int | str | None
    trial_seed: int


class Choice(NamedTuple):
    root: Path
    group: Group
    pick: Candidate
    variant: str | None
    setting: dict[str, Any]


def choose(root: Path, query: Query) -> Choice:
    rule = query.selection
    check_rule(rule)
    collection = Collection.read(root)
    group = _only_group(_current(collection), query)
    pick = group.pick(rule, collection.rule_settings)
    if pick is None:
        raise UserError(f"the {rule} rule has no model to pick: {RULES[rule].no_candidate}")
    if group.missing:
        log.warning("Selected without %s", counted(len(group.missing), "unfinished run"))
    setting = _setting(group, pick, rule, query.dsi)
    log.info(
        "The %s rule picks run %s at step %d of %s: %s on %s, tested on %s, trial %d",
        *(rule, pick.run.id, pick.record["step"], group.protocol.steps, group.slot.algorithm),
        *(group.protocol.dataset, group.protocol.domains[group.target], group.slot.trial_seed),
    )
    return Choice(root, group, pick, query.dsi, setting)


def _setting(group: Group, pick: Candidate, rule: str, variant: str | None) -> dict[str, Any]:
    if variant is None:
        return {"threshold": 0.0}
    if variant not in group.dsi:
        raise unknown("finished DSI variant", variant, group.dsi)
    result = group.dsi[variant].chosen(rule, pick)
    if result is None:
        raise UserError(f"{variant} has not been run on the model that the {rule} rule picks; launch the sweep again")
    return result["setting"]


def _current(collection: Collection) -> list[Group]:
    """A dataset's earlier protocols are left out, so that a smoke test never stands in for the real run."""
    protocols = last_protocols(collection.root)
    launched = {group.protocol.dataset for group in collection.groups if group.slot.protocol in protocols}
    groups = [
        group
        for group in collection.groups
        if group.runs and (group.slot.protocol in protocols or group.protocol.dataset not in launched)
    ]
    if not groups:
        raise UserError(f"no run of the last launch in {collection.root} has finished")
    return groups


def _only_group(groups: list[Group], query: Query) -> Group:
    """Narrow down by each part of the query; a part may be left out where the others imply it."""
    for name, facet in _FACETS.items():
        if (wanted := getattr(query, name)) is not None:
            by_number = [group for group in groups if facet(group)[0] == wanted]
            matches = by_number or [group for group in groups if name_key(facet(group)[1]) == name_key(str(wanted))]
            if not matches:
                raise unknown(name, wanted, {facet(group)[1] for group in groups})
            groups = matches
    cells = {tuple(facet(group)[1] for facet in _FACETS.values()) for group in groups}
    missing = [
        f"{name} ({', '.join(sorted({cell[at] for cell in cells}))})"
        for at, name in enumerate(_FACETS)
        if len({cell[: at + 1] for cell in cells}) > len({cell[:at] for cell in cells})
    ]
    if missing:
        raise UserError(f"the sweep has several models; give the {' and the '.join(missing)}")
    if len(groups) > 1:
        raise UserError("that cell has several protocols, such as backbones; launch the sweep with the one to use")
    return groups[0]
