"""Iwasawa and Matsuo, Test-Time Classifier Adjustment Module for Model-Agnostic Domain Generalization, NeurIPS 2021.

A class's template sums its most confident supports so far. The head alone decides who is a support and for how
long, so that is worked out first, and each batch only adds and removes a few features.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import Field, field_validator

from oodbench.core.deferred import F, nn, torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.hparams import Hparams
from oodbench.posthoc.adapting import STREAM_BATCH, entropy
from oodbench.posthoc.base import METHODS, Method
from oodbench.posthoc.images import Images
from oodbench.posthoc.suitability import overrides

ALL = -1


@METHODS.register
class T3A(Method):
    registry_name = "t3a"
    sees = "stream"

    class Setting(Settings):
        filter_k: int = 100
        batch_size: int = Field(STREAM_BATCH, ge=1)

        @field_validator("filter_k")
        @classmethod
        def _keeps_some(cls, filter_k: int) -> int:
            if filter_k < 1 and filter_k != ALL:
                raise ValueError(f"should be 1 or more, or {ALL} to keep every support, not {filter_k}")
            return filter_k

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        if overrides(algorithm, "infer", "make_classifier") or any(draw["nonlinear_classifier"] for draw in draws):
            raise UserError(
                f"t3a needs a model that predicts with one linear classifier, and this {algorithm} does not"
            )

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        head = self.model.algorithm.classifier
        if not isinstance(head, nn.Linear):
            raise UserError(f"t3a needs a linear classifier, not {type(head).__name__}")
        with torch.no_grad():
            rows, own_logits = head.weight.cpu(), head(head.weight).cpu()
            features, logits = self.outputs(images)
            return adjusted(torch.cat([rows, features]), torch.cat([own_logits, logits]), setting)


def adjusted(features: torch.Tensor, logits: torch.Tensor, setting: Any) -> torch.Tensor:
    """The first rows are the head's weights, one per class, and the rest the stream. Returns the stream's logits."""
    n_classes, labels = logits.shape[1], logits.argmax(dim=1)
    ends = range(n_classes + setting.batch_size, len(features) + setting.batch_size, setting.batch_size)
    rows, signs, counts = _changes(labels.tolist(), entropy(logits).tolist(), ends, setting.filter_k)
    changed = torch.tensor(rows)
    scales = torch.tensor(signs) / features.norm(dim=1).clamp_min(1e-12)[changed]
    sums, adjusted_logits = features.new_zeros(n_classes, features.shape[1]), []
    batches = features[n_classes:].split(setting.batch_size)
    for batch, own, scale in zip(batches, changed.split(counts), scales.split(counts), strict=True):
        if len(own):
            sums.index_add_(0, labels[own], features.index_select(0, own).mul_(scale[:, None]))
        adjusted_logits.append(F.linear(batch, sums).div_(sums.norm(dim=1).clamp_min_(1e-12)))
    return torch.cat(adjusted_logits)


def _changes(
    labels: list[int], entropies: list[float], ends: range, filter_k: int
) -> tuple[list[int], list[float], list[int]]:
    """The rows that join the supports (+1) or leave them (-1), and how many do so at each batch."""
    supports: dict[int, list[tuple[float, int]]] = defaultdict(list)
    rows: list[int] = []
    signs: list[float] = []
    counts, start = [], 0
    for end in ends:
        changes = {}
        for row in range(start, min(end, len(labels))):
            own, changes[row] = supports[labels[row]], 1.0
            heapq.heappush(own, (-entropies[row], -row))
            # The least confident leaves, and of equals the latest. If it only just joined, it never counted.
            if len(own) > filter_k != ALL and not changes.pop(leaving := -heapq.heappop(own)[1], None):
                changes[leaving] = -1.0
        rows += changes
        signs += changes.values()
        counts.append(len(changes))
        start = end
    return rows, signs, counts
