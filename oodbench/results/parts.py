"""Which images a post-hoc method is scored on, and which each rule may tune it on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodbench.datasets.cache import Images
from oodbench.datasets.corruptions import Corrupted, Corruption
from oodbench.datasets.splits import Split
from oodbench.datasets.trial import TrialData
from oodbench.results.protocol import Protocol

LEAVE_ONE_OUT = "leave_one_out"


class Portion(NamedTuple):
    """One domain's share of a part."""

    part: str
    env: int
    indices: np.ndarray
    corruption: Corruption | None = None

    @property
    def name(self) -> str:
        return f"{self.part}-{self.env}"

    def pixels(self, data: TrialData) -> Images:
        """The whole domain's, as the method must see them."""
        clean = data.images(self.env)
        return Corrupted(clean, self.corruption) if self.corruption else clean


def scored_split(data: TrialData, env: int, protocol: Protocol, tested: bool = False) -> Split:
    """A domain's split for its role in a run, cut to the protocol's limits on test and validation images."""
    if env in protocol.validation_envs:
        inside, outside = np.empty(0, np.int64), data.validation_images(env)
    else:
        inside, outside = data.test_split(env) if tested else data.split(env)
    if tested and protocol.uda_holdout_fraction:
        inside = data.adaptation_split(env, protocol.uda_holdout_fraction).inside
    return Split(inside[: protocol.max_test_images], outside[: protocol.max_validation_images])


def unlabeled_images(data: TrialData, env: int, protocol: Protocol) -> np.ndarray:
    """Those of a test domain that domain adaptation may see. They are never scored."""
    return data.adaptation_split(env, protocol.uda_holdout_fraction).outside


def portions(
    part: str, data: TrialData, protocol: Protocol, train_envs: Sequence[int], target: int | None
) -> list[Portion]:
    """With no target, the training domains' held-out splits stand in for the test images."""
    if target is not None and part in ("test", "test_out"):
        split = scored_split(data, target, protocol, tested=True)
        found = [Portion(part, target, split.inside if part == "test" else split.outside, protocol.corruption)]
    else:
        envs = protocol.validating_envs if part == "validation_domain" else train_envs
        found = [Portion(part, env, scored_split(data, env, protocol).outside) for env in envs]
    return [portion for portion in found if len(portion.indices)]


def unseen_portion(data: TrialData, protocol: Protocol, env: int) -> Portion:
    """The images of a training domain on which the leave-one-out rule scores the runs that did without it."""
    return Portion(LEAVE_ONE_OUT, env, scored_split(data, env, protocol, tested=True).inside)
