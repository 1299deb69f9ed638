"""Which images a post-hoc method is scored on, and which each rule may tune it on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodbench.datasets.splits import Split
from oodbench.datasets.trial import TrialData
from oodbench.results.protocol import Protocol


class Portion(NamedTuple):
    """One domain's share of a part."""

    part: str
    env: int
    indices: np.ndarray

    @property
    def name(self) -> str:
        return f"{self.part}-{self.env}"


def scored_split(data: TrialData, env: int, protocol: Protocol) -> Split:
    """A domain's split, cut to the protocol's limits on test and validation images."""
    inside, outside = data.split(env)
    return Split(inside[: protocol.max_test_images], outside[: protocol.max_validation_images])


def portions(part: str, data: TrialData, protocol: Protocol, train_envs: Sequence[int], target: int) -> list[Portion]:
    if part == "test":
        return [Portion(part, target, scored_split(data, target, protocol).inside)]
    envs = {"test_out": [target], "validation": train_envs}[part]
    return [Portion(part, env, scored_split(data, env, protocol).outside) for env in envs]
