"""What the methods that adapt to a stream share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from oodbench.compute import interruption
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.posthoc.images import Images

if TYPE_CHECKING:
    from oodbench.training.models import Classifier

STREAM_BATCH = 32
"""That of T3A's authors, who ran these methods under DomainBed's protocol."""


def entropy(logits: torch.Tensor) -> torch.Tensor:
    log_probabilities = logits.log_softmax(dim=1)
    return -(log_probabilities.exp() * log_probabilities).sum(dim=1)


def layers(model: Classifier, *kinds: type) -> list[Any]:
    return [layer for layer in model.algorithm.modules().modules() if isinstance(layer, kinds)]


def stream(images: Images, size: int, model: Classifier) -> Iterator[torch.Tensor]:
    """Batches that have statistics: a last lone image joins the batch before it."""
    if len(images) < 2:
        raise UserError("adapting to a stream needs two or more images")
    for batch in images.batches(size, model.device, smallest=2):
        interruption.check()
        yield batch
