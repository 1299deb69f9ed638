"""Chevalley et al., Invariant Causal Mechanisms through Distribution Matching, 2022."""

from __future__ import annotations

from typing import Any

import numpy as np

from oodbench.algorithms.base import ALGORITHMS, Batch
from oodbench.algorithms.coral import CORAL
from oodbench.algorithms.mmd import MMD
from oodbench.deferred import torch


@ALGORITHMS.register
class CausIRL_CORAL(CORAL):
    """Matches two random mixtures of the domains."""

    def draw(self, batch: Batch) -> dict[str, Any]:
        return {"cuts": batch.random.integers(len(batch.y) // batch.n_domains, size=batch.n_domains)}

    def penalty(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        cuts = np.asarray(self.draw(batch)["cuts"])
        after_cut = (np.arange(len(batch.y) // batch.n_domains) >= cuts[:, None]).ravel().astype(np.int64)
        if np.bincount(after_cut, minlength=2).min() < 2:
            return features.new_zeros(())
        return self.distance(features, batch.tensor(after_cut), 2)


@ALGORITHMS.register
class CausIRL_MMD(CausIRL_CORAL, MMD):
    """The same mixtures, with MMD's distance."""
