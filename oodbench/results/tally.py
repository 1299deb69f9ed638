"""Counting what a post-hoc method gets right, beside the model alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def tally(
    labels: Sequence[np.ndarray], plain: Sequence[np.ndarray], logits: Sequence[np.ndarray], in_full: bool
) -> dict[str, Any]:
    """Fields of `Scores`, from each domain's labels, the model's own logits and the method's."""
    hits = [own.argmax(axis=1) == truth for own, truth in zip(logits, labels, strict=True)]
    # Domains weigh the same, as in validation accuracy.
    figures = {"accuracy": sum(int(own.sum()) / len(own) for own in hits) / len(hits)}
    if not in_full:
        return figures
    truth, after = np.concatenate(labels), np.concatenate(hits)
    before = np.concatenate(plain).argmax(axis=1) == truth
    counts = np.bincount(4 * truth + 2 * before + after, minlength=4 * plain[0].shape[1]).reshape(-1, 2, 2)
    was_wrong, was_right = counts[:, 0], counts[:, 1]
    return figures | {
        "images": len(truth),
        "base_accuracy": int(before.sum()) / len(truth),
        "corrected": int(was_wrong[:, 1].sum()),
        "spoilt": int(was_right[:, 0].sum()),
        "preservation": _shares_right(was_right),
        "correction": _shares_right(was_wrong),
    }


def _shares_right(counts: np.ndarray) -> list[float | None]:
    return [hit / (miss + hit) if miss + hit else None for miss, hit in counts.tolist()]
