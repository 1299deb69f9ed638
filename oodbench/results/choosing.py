"""Finding the run, step and post-hoc setting behind one cell of a finished sweep."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oodbench.core.errors import UserError, unknown
from oodbench.core.wording import counted
from oodbench.datasets.base import name_key
from oodbench.results.collection import Collection, Group
from oodbench.results.launches import recalling_plugins
from oodbench.results.posthoc import Applied, Tried
from oodbench.results.rules import RULES, Candidate

log = logging.getLogger(__name__)

_FACETS: dict[str, Callable[[Group], tuple[int | None, str]]] = {
    "trial_seed": lambda group: (group.place.trial_seed, str(group.place.trial_seed)),
    "dataset": lambda group: (None, group.protocol.dataset),
    "algorithm": lambda group: (None, group.row.recipe.algorithm),
    "row": lambda group: (None, group.label),
    "test_domain": lambda group: (group.target, _target_name(group)),
    "train_domain": lambda group: (group.place.train_envs[0], "+".join(group.train_domains)),
}
"""A group's number and name under each part of a query."""


class Query(NamedTuple):
    posthoc: str | None = None
    selection: str | None = None
    dataset: str | None = None
    algorithm: str | None = None
    row: str | None = None
    test_domain: int | str | None = None
    train_domain: int | str | None = None
    trial_seed: int = 0


class Choice(NamedTuple):
    root: Path
    group: Group
    pick: Candidate
    applied: Applied | None = None
    tried: Tried | None = None
    """The post-hoc setting that the rule chose."""
    rule: str = "validation"


def choose(root: Path, query: Query) -> Choice:
    groups = _matching(_current(Collection.read(root)), query)
    rule = query.selection or _default_rule(groups[0])
    with recalling_plugins(root):
        if rule not in RULES:
            raise RULES.unknown(rule)
    group = _only_group(groups, rule, query.posthoc)
    pick = group.pick(rule)
    if pick is None:
        raise UserError(f"the {rule} rule has no model to pick: {group.why_no_pick(rule)}")
    if group.missing:
        log.warning("Selected without %s", counted(len(group.missing), "unfinished run"))
    applied, tried = _posthoc(group, rule, query.posthoc) if query.posthoc is not None else (None, None)
    log.info(
        "The %s rule picks run %s at step %d of %s: %s on %s, tested on %s, trial %d",
        *(rule, pick.run.id, pick.checkpoint.step, pick.run.protocol.steps, group.label),
        *(group.protocol.dataset, _target_name(group), group.place.trial_seed),
    )
    return Choice(root, group, pick, applied, tried, rule)


def _target_name(group: Group) -> str:
    return "none" if group.target is None else group.protocol.domains[group.target]


def _default_rule(group: Group) -> str:
    named = group.row.selection or ()
    return "validation_domain" if "validation_domain" in named and "validation" not in named else "validation"


def _posthoc(group: Group, rule: str, variant: str) -> tuple[Applied, Tried]:
    if variant not in group.posthoc:
        raise unknown("finished post-hoc variant", variant, group.posthoc)
    if found := group.applied(rule, variant):
        return found
    raise UserError(f"{variant} has not been run on the model that the {rule} rule picks; launch the sweep again")


def _current(collection: Collection) -> list[Group]:
    """A dataset's earlier protocols are left out, so that a smoke test never stands in for the real run."""
    last = collection.last_protocols
    launched = {group.protocol.dataset for group in collection.groups if group.protocol.table_key in last}
    groups = [
        group
        for group in collection.groups
        if group.runs and (group.protocol.table_key in last or group.protocol.dataset not in launched)
    ]
    if not groups:
        raise UserError(f"no run of the last launch in {collection.root} has finished")
    return groups


def _matching(groups: list[Group], query: Query) -> list[Group]:
    """Narrow down by each part of the query."""
    if query.test_domain is None and query.train_domain is None:
        # A model that was trained on every domain is there to be used.
        groups = [group for group in groups if group.target is None] or groups
    for name, facet in _FACETS.items():
        if (wanted := getattr(query, name)) is not None:
            facets = [facet(group) for group in groups]
            # Where domains are named by numbers, a number is a name and never a position.
            is_numbered = any(
                text.isdecimal() and int(text) < len(groups[0].protocol.domains) and int(text) != at
                for at, text in facets
            )
            matches = (
                [group for group, (_, text) in zip(groups, facets, strict=True) if text == str(wanted)]
                or [group for group, (at, _) in zip(groups, facets, strict=True) if at == wanted and not is_numbered]
                or [group for group in groups if name_key(facet(group)[1]) == name_key(str(wanted))]
            )
            if not matches:
                raise unknown(name, wanted, {text for _, text in facets})
            groups = matches
    return groups


def _only_group(groups: list[Group], rule: str, variant: str | None) -> Group:
    """A part of the query may be left out where the others imply it, or where one model serves all test domains."""

    def model(group: Group) -> object:
        pick, found = group.pick(rule), variant and group.applied(rule, variant)
        return pick and (group.label, pick.run.id, pick.checkpoint.step, str(found and found[1].setting))

    if len({group.place.train_envs for group in groups}) == 1 and len(set(map(model, groups))) == 1:
        return groups[0]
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
