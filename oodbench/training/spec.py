"""Everything that determines one training run."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from oodbench.algorithms import ALGORITHMS, Algorithm
from oodbench.core.settings import Settings
from oodbench.hparams import Hparam, Hparams, Space
from oodbench.networks import has_frozen_backbone
from oodbench.results.predictions import PredictionSet
from oodbench.results.protocol import Protocol
from oodbench.results.records import Checkpoint
from oodbench.results.scores import selectable_steps

SWAD_SUFFIX = "+SWAD"
SWAD_HPARAMS: Space = {
    "swad_n_converge": Hparam(3, minimum=1),
    "swad_n_tolerance": Hparam(6, minimum=1),
    "swad_tolerance_ratio": Hparam(0.3),
}
KEEP_LEVELS = ("none", "selectable", "all")
FEATURES_REVISION = 1
"""Raise it when an image's cached embeddings change, and raise the train stage's revision with it."""
PLAIN_VIEW = 0
"""The augmented views of an image count on from it."""
MANY_DOMAINS = 32
_SAMPLED_DOMAINS = 8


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

    @property
    def adapts(self) -> bool:
        """Whether its batches hold unlabelled images of the test domains."""
        return self.protocol.task == "domain_adaptation" and algorithm_class(self.algorithm).uses_unlabeled

    def kept_steps(self, checkpoints: Sequence[Checkpoint], predictions: PredictionSet | None = None) -> set[int]:
        """Any metric but accuracy needs the predictions."""
        if self.keep == "selectable":
            return selectable_steps(
                checkpoints, self.train_envs, self.protocol.validating_envs, self.metric, predictions
            )
        return {checkpoint.step for checkpoint in checkpoints if self.keep == "all"}


def algorithm_class(name: str) -> type[Algorithm]:
    return ALGORITHMS[name.removesuffix(SWAD_SUFFIX)]


def reads_features(hparams: Hparams) -> bool:
    """Whether a run takes cached embeddings in place of images."""
    return has_frozen_backbone(hparams) and os.environ.get("OODBENCH_FEATURE_CACHE") != "0"


def needed_views(hparams: Hparams, n_domains: int, train_envs: Sequence[int]) -> dict[int, range]:
    """The views of each domain that a run on embeddings reads."""
    augmented = hparams["feature_views"] if hparams["data_augmentation"] else 0
    return {env: range(PLAIN_VIEW, PLAIN_VIEW + 1 + augmented * (env in train_envs)) for env in range(n_domains)}


def domains_per_step(hparams: Hparams, n_domains: int) -> int:
    automatic = _SAMPLED_DOMAINS if n_domains > MANY_DOMAINS else n_domains
    return min(hparams["domains_per_step"] or automatic, n_domains)
