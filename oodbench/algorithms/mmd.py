"""Li et al., Domain Generalization with Adversarial Feature Learning, CVPR 2018."""

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS
from oodbench.algorithms.coral import CORAL
from oodbench.core.deferred import torch


@ALGORITHMS.register
class MMD(CORAL):
    replayable = True
    uses_unlabeled = True

    def distance(self, features: torch.Tensor, groups: torch.Tensor, n_groups: int) -> torch.Tensor:
        return penalties.mmd(features, groups, n_groups)
