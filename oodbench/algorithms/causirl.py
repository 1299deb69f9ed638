"""Chevalley et al., Invariant Causal Mechanisms through Distribution Matching, 2022."""

from typing import Any

from oodbench.algorithms.base import ALGORITHMS, Batch
from oodbench.algorithms.coral import CORAL
from oodbench.algorithms.mmd import MMD
from oodbench.core.deferred import torch


@ALGORITHMS.register
class CausIRL_CORAL(CORAL):
    """Matches two random mixtures of the domains."""

    replayable = True

    def draw(self, batch: Batch) -> dict[str, Any]:
        return {"cuts": batch.random.integers(len(batch.y) // batch.n_domains, size=batch.n_domains)}

    def penalty(self, batch: Batch, features: torch.Tensor) -> torch.Tensor:
        if len(features) < 4:
            return features.new_zeros(())
        rows = torch.arange(len(features), device=features.device)
        after_cut = (batch.by_domain(rows) % (len(rows) // batch.n_domains) >= batch.draws["cuts"][:, None]).flatten()
        # A mixture of under two rows has no covariance. Then any sound split stands in, and counts for nothing.
        usable = torch.minimum(after_cut.sum(), (~after_cut).sum()) >= 2
        return usable * self.distance(features, torch.where(usable, after_cut, rows % 2), 2)


@ALGORITHMS.register
class CausIRL_MMD(CausIRL_CORAL, MMD):
    """The same mixtures, with MMD's distance."""

    replayable = True
