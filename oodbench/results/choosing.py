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
    "test_domain": lambda group: (group.target, group.protocol.domains[group.target]),
    "train_domain": lambda group: (group.place.train_envs[0], "+".join(group.train_domains)),
}
"""A group's number and name under each part of a query."""


class Query(NamedTuple):
    posthoc: str | None = None
    selection: str = "validation"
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


def choose(root: Path, query: Query) -> Choice:
    rule = query.selection
    with recalling_plugins(root):
        no_candidate = RULES[rule].no_candidate
    group = _only_group(_current(Collection.read(root)), query)
    pick = group.pick(rule)
    if pick is None:
        raise UserError(f"the {rule} rule has no model to pick: {no_candidate}")
    if group.missing:
        log.warning("Selected without %s", counted(len(group.missing), "unfinished run"))
    posthoc = _posthoc(group, rule, query.posthoc) if query.posthoc is not None else ()
    log.info(
        "The %s rule picks run %s at step %d of %s: %s on %s, tested on %s, trial %d",
        *(rule, pick.run.id, pick.checkpoint.step, pick.run.protocol.steps, group.label),
        *(group.protocol.dataset, group.protocol.domains[group.target], group.place.trial_seed),
    )
    return Choice(root, group, pick, *posthoc)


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


def _only_group(groups: list[Group], query: Query) -> Group:
    """Narrow down by each part of the query; a part may be left out where the others imply it."""
    for name, facet in _FACETS.items():
        if (wanted := getattr(query, name)) is not None:
            exact = [group for group in groups if facet(group)[1] == str(wanted)]
            by_number = [group for group in groups if facet(group)[0] == wanted]
            if exact and by_number and facet(exact[0]) != facet(by_number[0]):
                raise UserError(
                    f"the {name} {wanted} is ambiguous: it is a name, and the position of {facet(by_number[0])[1]}"
                )
            alike = [group for group in groups if name_key(facet(group)[1]) == name_key(str(wanted))]
            if not (matches := exact or by_number or alike):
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
