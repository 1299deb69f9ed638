"""Radford et al., Learning Transferable Visual Models From Natural Language Supervision, ICML 2021."""

from typing import ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.hparams import Hparams


@ALGORITHMS.register
class ZeroShot(Algorithm):
    """Picks the class whose prompts lie nearest to the image. It learns nothing from the dataset."""

    trains = False
    acts_on = "logits"
    pinned: ClassVar[Hparams] = {
        "tuning": "head",
        "head_init": "zero_shot",
        "nonlinear_classifier": False,
        "frozen_stages": 0,
        "data_augmentation": False,
    }

    def build(self) -> None:
        self.modules().requires_grad_(False)

    def train_step(self, batch: Batch) -> Logs:
        return {}
