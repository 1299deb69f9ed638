"""Loading the classifier, denoisers and setting behind one cell of a finished sweep."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from oodbench import layout
from oodbench.collection import Collection, Group
from oodbench.datasets.base import name_key
from oodbench.diffusion.loading import load_denoisers
from oodbench.diffusion.sampling import Translator
from oodbench.dsi.spec import DSISpec
from oodbench.errors import UserError, unknown
from oodbench.files import read_json
from oodbench.hardware import choose_hardware
from oodbench.selection import RULES, check_rule
from oodbench.training.models import Classifier

log = logging.getLogger(__name__)


class Query(NamedTuple):
    dataset: str | None
    algorithm: str | None
    test_domain: int | str | None
    train_domain: int | str | None
    trial_seed: int


def load_selected(
    root: Path, query: Query, rule: str, variant: str | None
) -> tuple[Classifier, dict[str, Translator], dict[str, Any]]:
    check_rule(rule)
    collection = Collection.read(root)
    group = _only_group(collection.groups, query)
    pick = group.pick(rule, collection.rule_settings)
    if pick is None:
        raise UserError(f"the {rule} rule has no model to pick: {RULES[rule].no_candidate}")
    if group.missing:
        log.warning("Selected without %d runs that have not finished", len(group.missing))
    classifier = Classifier(layout.checkpoint(pick.run.folder, pick.record["step"]))
    if classifier.blueprint.channels != 3:
        raise UserError(f"this model takes {classifier.blueprint.channels} channels, and pictures have 3")
    if variant is None:
        return classifier, {}, {"threshold": 0.0}
    if variant not in group.dsi:
        raise unknown("finished DSI variant", variant, group.dsi)
    result = group.dsi[variant].chosen(rule, pick)
    if result is None:
        raise UserError(f"{variant} has not been run on the model that the {rule} rule picks; launch the sweep again")
    spec = DSISpec(read_json(group.dsi[variant].folder / layout.JOB)["spec"], root)
    denoisers = load_denoisers(spec.variant.denoiser, spec.model_folders(), choose_hardware(group.protocol.precision))
    translators = {
        name: Translator(denoiser, spec.variant.sampler, query.trial_seed) for name, denoiser in denoisers.items()
    }
    return classifier, translators, result["setting"]


def _only_group(groups: list[Group], query: Query) -> Group:
    """Narrow down by each part of the query; a part may be left out where the sweep has only one value."""
    groups = [group for group in groups if group.runs]
    facets = {
        "trial_seed": (query.trial_seed, lambda group: (group.slot.trial_seed, str(group.slot.trial_seed))),
        "dataset": (query.dataset, lambda group: (None, group.protocol.dataset)),
        "algorithm": (query.algorithm, lambda group: (None, group.slot.algorithm)),
        "test_domain": (query.test_domain, lambda group: (group.target, group.protocol.domains[group.target])),
        "train_domain": (query.train_domain, lambda group: (group.slot.train_envs[0], "+".join(group.train_domains))),
    }
    for name, (wanted, facet) in facets.items():
        values = {facet(group)[1] for group in groups}
        if wanted is not None:
            by_number = [group for group in groups if facet(group)[0] == wanted]
            groups = by_number or [group for group in groups if name_key(facet(group)[1]) == name_key(str(wanted))]
            if not groups:
                raise unknown(name, wanted, values)
        elif len(values) > 1:
            raise UserError(f"the sweep has several models; give the {name}: {', '.join(sorted(values))}")
    if len(groups) > 1:
        raise UserError("the folder holds that cell under several protocols; keep one sweep to a folder to predict")
    return groups[0]
