"""Refusing, at planning, a setting that an algorithm would ignore or that would turn it into ERM."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType
from typing import TYPE_CHECKING, cast

from oodbench.algorithms.optimisation import changed, setting
from oodbench.core.errors import UserError, unknown
from oodbench.core.extras import require_extra
from oodbench.hparams import Hparams
from oodbench.networks import OPEN_CLIP, has_frozen_backbone

if TYPE_CHECKING:
    from oodbench.algorithms.base import Algorithm

HARD_LABELS = {"label_smoothing": "its penalty is derived from the plain cross-entropy"}
_PLACES = ("logits", "features", "maps", "images")
_SUBSET_CALLS = {"domain_ids", "domain_labels", "own_rows"}
_SMOOTHING_CALLS = {"risk", "domain_risks", "label_loss"}


def check_recipe(kind: type[Algorithm], hparams: Hparams, n_domains: int) -> None:
    own = partial(setting, kind, hparams)
    _check_network(hparams | {name: own(name) for name in ("tuning", "head_init", "layer_decay")})
    if kind.acts_on not in (None, *_PLACES):
        raise unknown(f"{kind.__name__}.acts_on", kind.acts_on, _PLACES)
    refuses = {**kind.refuses, **_ignored_by_plug_in(cast(type, kind))}
    for name in changed(kind, hparams, *refuses):
        if name != "domains_per_step" or own(name) < n_domains:
            advice = f"; set it to {n_domains}" if name == "domains_per_step" else ""
            raise UserError(f"{kind.__name__} does not work with {name} = {own(name)!r}: {refuses[name]}{advice}")
    if 0 < own("domains_per_step") < min(kind.min_domains, n_domains):
        raise UserError(f"{kind.__name__} compares domains, so it needs domains_per_step of {kind.min_domains} or more")
    if has_frozen_backbone(hparams) and kind.acts_on in ("images", "maps"):
        needed = "the images" if kind.acts_on == "images" else "the backbone's feature maps"
        raise UserError(
            f"{kind.__name__} works on {needed}, and tuning = {own('tuning')!r} keeps only fixed embeddings; "
            "use 'lora', 'lp_ft' or 'full'"
        )
    if own("tuning") == "head" and kind.acts_on == "features":
        raise fixed_features(kind)


def fixed_features(kind: type[Algorithm], advice: str = "") -> UserError:
    return UserError(
        f"{kind.__name__} shapes the features, and tuning = 'head' fixes them, so its penalty would do nothing; "
        f"use 'adapter', 'lora', 'lp_ft' or 'full'{advice}"
    )


def _check_network(hparams: Hparams) -> None:
    tuning = hparams["tuning"]
    if tuning == "lora":
        require_extra("lora", "tuning = 'lora'")
    if hparams.get("frozen_stages") and tuning not in ("full", "lp_ft"):
        raise UserError(f"tuning = {tuning!r} freezes the whole backbone, so frozen_stages would do nothing")
    if hparams["layer_decay"] != 1 and has_frozen_backbone(hparams):
        raise UserError(f"tuning = {tuning!r} trains no layer of the backbone, so layer_decay would do nothing")
    if hparams["head_init"] == "zero_shot":
        if not (hparams["backbone"].startswith(OPEN_CLIP) and hparams["pretrained"]):
            raise UserError(
                "a zero-shot head needs a pretrained backbone with a text tower, such as "
                f"{OPEN_CLIP}timm/vit_base_patch32_clip_224.openai, not {hparams['backbone']}"
            )
        if hparams["nonlinear_classifier"]:
            raise UserError("a zero-shot head is linear, so nonlinear_classifier should be false")


def is_plug_in(kind: type) -> bool:
    return not kind.__module__.startswith("oodbench.") and kind is not object


@cache
def _ignored_by_plug_in(kind: type) -> dict[str, str]:
    """Judged by the names that its methods use. It is built only in a job, where its optimiser is checked again."""
    members = [(name, value) for cls in kind.__mro__ if is_plug_in(cls) for name, value in vars(cls).items()]
    functions = [(name, inspect.unwrap(value)) for name, value in members if inspect.isfunction(value)]
    used = [(name, set(_names_in(function.__code__))) for name, function in functions]
    everywhere = {name for _, names in used for name in names}

    def replaces(*methods: str) -> bool:
        return any(name in methods and not names & {"super", *methods} for name, names in used)

    ignored = {}
    if replaces("objective", "train_step") and not everywhere & _SMOOTHING_CALLS:
        ignored["label_smoothing"] = "its loss does not come from self.risk(), self.label_loss() or self.domain_risks()"
    if replaces("make_optimizer") and "adam" not in everywhere:
        ignored["optimizer"] = "its make_optimizer() does not call self.adam()"
    if any({"task", "n_domains"} <= names for _, names in used) and not everywhere & _SUBSET_CALLS:
        ignored["domains_per_step"] = "it reads task.n_domains, but not which of those domains a batch holds"
    return ignored


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
