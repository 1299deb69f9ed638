"""Applying a method's settings to each part of the data, and scoring them. Only this file sees the labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from oodbench.compute import interruption
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.datasets.trial import TrialData
from oodbench.posthoc.base import Images, Method
from oodbench.results.parts import Portion
from oodbench.results.posthoc import Scores, Tried
from oodbench.results.tally import tally


def apply(
    method: Method, settings: Sequence[Settings], data: TrialData, parts: Mapping[str, Sequence[Portion]]
) -> list[Tried]:
    tried = [Tried(setting.model_dump(), {}) for setting in settings]
    for part, portions in parts.items():
        images = [Images(portion.name, data.images(portion.env), portion.indices) for portion in portions]
        labels = [data.labels(portion.env)[portion.indices] for portion in portions]
        plain = [method.plain_logits(some).numpy() for some in images]
        for setting, result in zip(settings, tried, strict=True):
            interruption.check()
            logits = [
                _checked(method, method.logits(some, setting), own.shape).numpy()
                for some, own in zip(images, plain, strict=True)
            ]
            figures = tally(labels, plain, logits, in_full=part == "test")
            result.parts[part] = Scores(**figures, **method.figures(images, setting))
    return tried


def _checked(method: Method, logits: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    name = type(method).__name__
    if not isinstance(logits, torch.Tensor) or logits.shape != shape:
        raise UserError(f"{name}.logits() should return a tensor of shape {list(shape)}, a row for each image")
    if not logits.isfinite().all():
        raise UserError(f"{name} gave logits that are not finite")
    return logits.detach().float().cpu()
