"""What an algorithm is given: its task when it is built, and a batch at each step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from oodbench.core.deferred import Device, Dtype, F, Tensor, torch

if TYPE_CHECKING:
    from oodbench.networks.featurizer import Featurizer


@dataclass(frozen=True)
class Task:
    n_classes: int
    n_domains: int
    channels: int
    make_featurizer: Callable[[int], Featurizer]
    """Builds a featurizer for images with that many channels."""
    device: Device
    dtype: Dtype
    steps: int | None = None
    """How many steps the run takes. None where a saved model is loaded."""
    n_unlabeled_domains: int = 0
    """How many domains `Batch.unlabeled` holds."""
    zero_shot_head: Callable[[], dict[str, Tensor]] | None = None
    """Gives the weights that a linear classifier starts from, unless it starts at random."""


@dataclass(frozen=True)
class Batch:
    """Equally many images from each training domain, one domain after another."""

    x: Tensor
    y: Tensor
    n_domains: int
    random: np.random.Generator
    """This step's random stream."""
    draws: dict[str, Tensor] = field(default_factory=dict)
    """What the algorithm's `draw` returned, on the device."""
    unlabeled: Tensor | None = None
    """In domain adaptation, as many images from each test domain, one domain after another."""
    domain_ids: Tensor | None = None
    """Where a step has only some of the training domains, their sorted positions among all."""

    def by_domain(self, rows: torch.Tensor) -> torch.Tensor:
        """[n, ...] as [domain, image, ...]."""
        return rows.unflatten(0, (self.n_domains, -1))

    def split(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(zip(self.by_domain(self.x), self.by_domain(self.y), strict=True))

    @property
    def domains(self) -> torch.Tensor:
        return torch.arange(len(self.y), device=self.y.device) // (len(self.y) // self.n_domains)

    @property
    def domain_labels(self) -> torch.Tensor:
        """Each row's position among all the training domains, where `domains` counts only the batch's."""
        return self.domains if self.domain_ids is None else self.domain_ids[self.domains]

    def own_rows(self, per_domain: torch.Tensor) -> torch.Tensor:
        """From a row for each training domain, those of the batch's domains."""
        return per_domain if self.domain_ids is None else per_domain[self.domain_ids]

    def with_own_rows(self, per_domain: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`per_domain` with those rows replaced."""
        return rows if self.domain_ids is None else per_domain.index_copy(0, self.domain_ids, rows)

    def risks(self, logits: torch.Tensor) -> torch.Tensor:
        """Each domain's mean cross-entropy."""
        return self.by_domain(F.cross_entropy(logits, self.y, reduction="none")).mean(dim=1)

    def tensor(self, values: Any) -> torch.Tensor:
        """Host numbers on the batch's device, without waiting for it."""
        tensor = values if isinstance(values, torch.Tensor) else torch.as_tensor(np.asarray(values))
        return tensor.to(
            self.x.device, self.x.dtype if tensor.is_floating_point() else None, non_blocking=self.x.is_cuda
        )
