"""Everything that determines one training run."""

from collections.abc import Sequence
from typing import Any, Literal

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.core.settings import Settings
from oodbench.hparams import Hparam, Space
from oodbench.results.protocol import Protocol
from oodbench.results.records import Checkpoint
from oodbench.results.scores import selectable_steps, validation_accuracy

SWAD_SUFFIX = "+SWAD"
SWAD_HPARAMS: Space = {
    "swad_n_converge": Hparam(3, minimum=1),
    "swad_n_tolerance": Hparam(6, minimum=1),
    "swad_tolerance_ratio": Hparam(0.3),
}


KEEP_LEVELS = ("none", "selectable", "all")


class TrainSpec(Settings):
    protocol: Protocol
    algorithm: str
    revision: int = 1
    code: str | None = None
    """A checksum of a plug-in's source."""
    weights: str | None = None
    """A checksum of the backbone's initial weights."""
    hparams: dict[str, Any]
    hparams_seed: int
    trial_seed: int
    seed: int
    train_envs: list[int]
    test_envs: list[int]
    auxiliary: bool = False
    score_training_splits: bool = False
    keep: Literal["none", "selectable", "all"]
    keeps_picks: bool = False
    """A post-hoc method will need the checkpoint that each rule picks."""
    delta: float
    metric: str = "accuracy"

    def kept_steps(self, checkpoints: Sequence[Checkpoint]) -> set[int]:
        if self.keep == "selectable":
            steps = selectable_steps(checkpoints, self.train_envs)
            if checkpoints and (envs := self.protocol.validating_envs):
                steps.add(max(checkpoints, key=lambda checkpoint: validation_accuracy(checkpoint, envs)).step)
            return steps
        return {checkpoint.step for checkpoint in checkpoints if self.keep == "all"}


def algorithm_class(name: str) -> type[Algorithm]:
    return ALGORITHMS[name.removesuffix(SWAD_SUFFIX)]
