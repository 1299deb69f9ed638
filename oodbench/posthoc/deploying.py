"""A finished post-hoc result outside its sweep: the chosen setting, on the user's pictures or as a network."""

from typing import TYPE_CHECKING

import numpy as np

from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.posthoc.applying import FITTED, checked_logits
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images
from oodbench.results.choosing import Choice
from oodbench.results.launches import recalling_plugins

if TYPE_CHECKING:
    from oodbench.training.combined import Network


def logits_for(choice: Choice, pixels: np.ndarray) -> torch.Tensor:
    """For uint8 [n, side, side, channels] at the model's size, in that order. A stream is all of them, shuffled."""
    with recalling_plugins(choice.root):
        method, setting = _restored(choice)
        order = np.random.default_rng(choice.group.place.trial_seed).permutation(len(pixels))
        n_classes = len(method.model.blueprint.classes)
        logits = checked_logits(method, Images("pictures", pixels, order), setting, n_classes)
        return logits[torch.from_numpy(np.argsort(order))]


def network_for(choice: Choice) -> Network:
    with recalling_plugins(choice.root):
        method, setting = _restored(choice)
        return method.network(setting)


def _restored(choice: Choice) -> tuple[Method, Settings]:
    from oodbench.compute.tensor_files import load_tree

    applied, tried = choice.applied, choice.tried
    assert applied is not None and tried is not None, "the choice has a post-hoc variant"
    kind = METHODS[applied.method]
    if kind.stage != Method.stage:
        raise UserError(f"{applied.method} does not give a fixed network")
    method, setting = kind(choice.root, applied.members, tried.setting), kind.Setting.parse(tried.setting)
    if (path := applied.folder / FITTED).exists():
        method.fits[setting.model_dump_json()] = load_tree(path)
    elif kind.fit is not Method.fit:
        raise UserError(f"{path} is missing; delete its folder and launch again")
    return method, setting
