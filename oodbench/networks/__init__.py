"""Featurizers and heads. This file imports no torch, so that planning can check a backbone's name."""

import importlib.metadata
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from oodbench.core.errors import unknown
from oodbench.core.hashing import digest

SMALL_CNNS = ("cnn7", "mnist_cnn")
PARAMETER_COUNTS = {
    "cnn7": 200_000,
    "mnist_cnn": 370_000,
    "resnet18.tv_in1k": 11_200_000,
    "resnet50.tv_in1k": 23_500_000,
    "efficientnet_b0.ra_in1k": 4_000_000,
}
"""The protocols' own backbones, known without importing timm. The counts feed disk estimates."""


@cache
def check_backbone(name: str, pretrained: bool, cache_dir: Path) -> None:
    """Importing timm takes seconds, so a name that it has accepted is remembered."""
    if name in PARAMETER_COUNTS or name.startswith(("hf-hub:", "local-dir:")):
        return
    accepted = cache_dir / "backbones" / digest(name, pretrained, importlib.metadata.version("timm"))
    if os.path.exists(accepted):
        return
    import timm

    with_weights = timm.list_pretrained()
    valid = {*with_weights, *(tagged.partition(".")[0] for tagged in with_weights), *SMALL_CNNS}
    if name not in valid and (pretrained or not timm.is_model(name)):
        raise unknown("pretrained backbone" if timm.is_model(name) else "backbone", name, valid)
    with suppress(OSError):  # The cache may be read-only.
        accepted.parent.mkdir(parents=True, exist_ok=True)
        accepted.touch()
