"""Everything that determines one training run."""

from typing import Any, Literal

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.core.settings import Settings
from oodbench.hparams import Hparam, Space
from oodbench.results.protocol import Protocol

SWAD_SUFFIX = "+SWAD"
SWAD_HPARAMS: Space = {
    "swad_n_converge": Hparam(3, minimum=1),
    "swad_n_tolerance": Hparam(6, minimum=1),
    "swad_tolerance_ratio": Hparam(0.3),
}


class TrainSpec(Settings):
    protocol: Protocol
    algorithm: str
    code: str | None
    hparams: dict[str, Any]
    hparams_seed: int
    trial_seed: int
    seed: int
    train_envs: list[int]
    test_envs: list[int]
    auxiliary: bool
    keep: Literal["none", "selectable", "all"]
    score_training_splits: bool
    delta: float
    search: str


def algorithm_class(name: str) -> type[Algorithm]:
    return ALGORITHMS[name.removesuffix(SWAD_SUFFIX)]
