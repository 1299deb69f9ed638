"""Algorithm 1 of the paper, for a batch of images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oodbench.dsi.confidence import CONFIDENCES
from oodbench.dsi.settings import ORIGINAL, Cascade

TransferredLogits = Callable[[float, int, Tensor], Tensor]
"""A start time, a source model's number and rows of the batch, to those transfers' logits."""


class Outcome(NamedTuple):
    logits: Tensor
    confidences: Tensor
    levels: Tensor
    """How far each image went: 0 for no transfer, else the number of its last start time."""


class Prediction(NamedTuple):
    labels: Tensor
    confidences: Tensor
    logits: Tensor
    levels: Tensor
    """0 where the image was not transferred, else the number of the last start time that was tried."""
    transferred: dict[str, Tensor]
    """By source: each image's last transfer, or the image itself at level 0."""


def cascade(
    original: Tensor,
    transferred: TransferredLogits,
    setting: Cascade,
    sources: Sequence[str],
    atypical: Tensor | None = None,
) -> Outcome:
    """`atypical` is the reconstruction gate's verdict on each image, which replaces the first confidence test."""
    score, members = CONFIDENCES[setting.confidence], setting.source_indices(sources)
    # In float64, because a classifier's confidence often rounds to 1 in float32.
    logits, confidences = original.clone(), score(original[:, None].double())
    levels = torch.zeros(len(original), dtype=torch.long)
    rows = (confidences <= setting.threshold if atypical is None else atypical).nonzero()[:, 0]
    for level in setting.levels(sources):
        if not len(rows):
            break
        ensemble = [transferred(setting.start_times[level - 1], source, rows) for source in members]
        stacked = torch.stack([original[rows], *ensemble] if ORIGINAL in setting.members else ensemble, dim=1)
        new_confidences = score(stacked.double())
        confident = new_confidences > setting.threshold
        accepted = confident | (setting.fallback == "last")
        logits[rows[accepted]] = stacked.mean(dim=1)[accepted]
        confidences[rows[accepted]] = new_confidences[accepted]
        levels[rows] = level
        rows = rows[~confident]
    return Outcome(logits, confidences, levels)
