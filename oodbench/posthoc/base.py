"""What a post-hoc method is: a function from trained models and unlabelled images to logits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.registry import Registry
from oodbench.core.settings import Settings
from oodbench.datasets.cache import Images as Pixels
from oodbench.dsi.settings import MAX_SETTINGS
from oodbench.hparams import Hparams
from oodbench.results.posthoc import Member, Sees, Takes

if TYPE_CHECKING:
    from oodbench.training.models import Classifier


@dataclass(frozen=True, eq=False)
class Images:
    """Some images of one domain, in a seeded, shuffled order and without their labels."""

    name: str
    """Tells these from the job's other images."""
    pixels: Pixels
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def batches(self, size: int, device: torch.device) -> Iterator[torch.Tensor]:
        """Each is [n, channels, side, side] in [0, 1]."""
        from oodbench.training.batches import as_floats

        for start in range(0, len(self), size):
            yield as_floats(torch.from_numpy(self.pixels[self.indices[start : start + size]]), device)


class Method:
    """Most methods state their `Setting` and write `logits`."""

    Setting: ClassVar[type[Settings]] = Settings
    """The keys of its table in a sweep file. Each may instead be listed under `choose`."""
    takes: ClassVar[Takes] = "picked"
    sees: ClassVar[Sees] = "image"
    revision: ClassVar[int] = 1
    """Raise it when a built-in method's results change, so that finished jobs are redone."""
    stage: ClassVar[str] = "posthoc"

    def __init__(self, root: Path, members: Sequence[Member], options: Mapping[str, Any]) -> None:
        self.root, self.members, self.options = root, members, options

    @classmethod
    def settings(cls, options: Mapping[str, Any], where: str = "") -> Sequence[Settings]:
        """Every combination to try."""
        fixed, choose = {key: value for key, value in options.items() if key != "choose"}, options.get("choose", {})
        if not isinstance(choose, dict) or not all(isinstance(values, list) and values for values in choose.values()):
            raise UserError(f"{where}.choose: should give a list of values for each setting")
        if math.prod(map(len, choose.values())) > MAX_SETTINGS:
            raise UserError(f"{where}.choose: at most {MAX_SETTINGS} settings can be tried")
        points = (dict(zip(choose, values, strict=True)) for values in product(*choose.values()))
        return [cls.Setting.parse(fixed | point, where) for point in points]

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        """Refuse, at planning time, a row that the method cannot apply to. `draws` are those of one cell."""

    def load(self, member: Member) -> Classifier:
        """A fresh copy, which the method may change."""
        from oodbench.training.models import Classifier

        return Classifier(member.checkpoint(self.root))

    @cached_property
    def model(self) -> Classifier:
        """The model that the rule picked. All calls share it, so leave it unchanged."""
        return self.load(self.members[0])

    def plain_logits(self, images: Images) -> torch.Tensor:
        """The picked model's own, which the method's are compared with."""
        from oodbench.training.evaluation import EVALUATION_BATCH

        return torch.cat([self.model(batch).cpu() for batch in images.batches(EVALUATION_BATCH, self.model.device)])

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        """[image, class], in the order of `images`."""
        raise NotImplementedError

    def figures(self, images: Sequence[Images], setting: Any) -> dict[str, Any]:
        """Further fields of `Scores` for these images, whose logits have been asked for."""
        return {}

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Further keys for the job's record, and for its entry in `models`."""
        return {}, {}


METHODS: Registry[Method] = Registry("post-hoc method")
