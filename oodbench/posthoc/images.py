"""What a method is given: unlabelled images, views of them, and the training domains."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oodbench.core.deferred import Tensor, torch
from oodbench.datasets.cache import Images as Pixels
from oodbench.results.parts import Portion
from oodbench.results.posthoc import Member


@dataclass(frozen=True, eq=False)
class Images:
    """Some images of one domain, in a seeded, shuffled order and without their labels."""

    name: str
    """Tells these from the job's other images."""
    pixels: Pixels
    indices: np.ndarray
    portion: Portion | None = None
    """Where they are in the dataset. None for a user's own pictures."""

    def __len__(self) -> int:
        return len(self.indices)

    def batches(self, size: int, device: torch.device, smallest: int = 1) -> Iterator[torch.Tensor]:
        """Each is [n, channels, side, side] in [0, 1]. A remainder under `smallest` joins the batch before it."""
        from oodbench.training.batches import as_floats

        for rows in np.split(self.indices, range(size, len(self) - smallest + 1, size)):
            yield as_floats(torch.from_numpy(self.pixels[rows]), device)


class View(NamedTuple):
    """A fixed change to each image."""

    name: str
    """Results are cached under it, so it must hold every setting that `apply` depends on."""
    apply: Callable[[Tensor], Tensor]


PLAIN = View("plain", lambda batch: batch)


class Outputs(NamedTuple):
    """On the CPU, with a row for each image."""

    features: Tensor
    logits: Tensor


class Source(NamedTuple):
    """The domains that the models were trained on. More is better in both scores, which use the sweep's metric."""

    images: Sequence[Images]
    """Each domain's in-split."""
    labels: Sequence[np.ndarray]
    score: Callable[[Callable[[Images], Tensor]], float]
    """Of a function from images to logits, on the validation splits."""
    recorded_score: Callable[[Member], float]
    """Of a checkpoint, on the same."""
