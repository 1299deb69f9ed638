"""Featurizers and heads. This file imports no torch, so that planning can check a backbone's name."""

import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from oodbench.core.errors import unknown
from oodbench.core.extras import require_extra
from oodbench.core.hashing import digest

SMALL_CNNS = ("cnn7", "mnist_cnn", "digits_cnn")
PROTOCOL_BACKBONES = {
    "cnn7": (64, 200_000),
    "mnist_cnn": (128, 370_000),
    "digits_cnn": (1024, 4_540_000),
    "resnet18.tv_in1k": (512, 11_200_000),
    "resnet50.tv_in1k": (2048, 23_500_000),
    "efficientnet_b0.ra_in1k": (1280, 4_000_000),
}
"""The protocols' own backbones, known without importing timm: their numbers of features and of parameters."""
OPEN_CLIP = "open_clip:"
_WEB_SCALE = re.compile(
    r"clip|openai|laion|datacomp|dfn\d|commonpool|webli|siglip|align|lvd\d+m|dinov[23]|merged\d+[bm]|m38m|m30m|eva\d*_"
    r"|jft|yfcc|ig1b|swag|wsl|swsl|ssl|seer|cc12m|sa1b|aimv2|pe_(core|lang|spatial)|radio|metaclip|\.ns_"
)
_IMAGENET = re.compile(r"in(1|12|21|22)k")


def has_frozen_backbone(hparams: Mapping[str, Any]) -> bool:
    """Whether an image's embedding stays the same throughout training, so that it can be cached."""
    return hparams.get("tuning") in ("head", "adapter")


def pretraining(backbone: str, pretrained: bool) -> str:
    """The kind of data behind the initial weights, as far as their name tells, in a few words for a caption."""
    if not pretrained or backbone in SMALL_CNNS:
        return "none"
    source, _, place = backbone.rpartition(":")
    is_timm_name = not source or (source == "hf-hub" and place.startswith("timm/"))
    if source == "open_clip" or (is_timm_name and _WEB_SCALE.search(place)):
        return "web-scale data, which may include the test domain"
    if is_timm_name and _IMAGENET.search(place.partition(".")[2]):
        return "ImageNet"
    return "unknown data, which may include the test domain"


@cache
def check_backbone(name: str, pretrained: bool, cache_dir: Path | None) -> None:
    """Importing timm takes seconds, so a name that it has accepted is remembered."""
    if name.startswith(OPEN_CLIP):
        require_extra("clip", f"the backbone {name}")
    if name in PROTOCOL_BACKBONES or name.startswith(("hf-hub:", "local-dir:", OPEN_CLIP)):
        return
    accepted = cache_dir and cache_dir / "backbones" / digest(name, pretrained, importlib.metadata.version("timm"))
    if accepted and os.path.exists(accepted):
        return
    import timm

    with_weights = timm.list_pretrained()
    valid = {*with_weights, *(tagged.partition(".")[0] for tagged in with_weights), *SMALL_CNNS}
    if name not in valid and (pretrained or not timm.is_model(name)):
        raise unknown("pretrained backbone" if timm.is_model(name) else "backbone", name, valid)
    if accepted:
        with suppress(OSError):  # The cache may be read-only.
            accepted.parent.mkdir(parents=True, exist_ok=True)
            accepted.touch()
