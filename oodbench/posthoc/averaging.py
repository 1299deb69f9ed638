"""What the methods that average weights share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparams
from oodbench.posthoc.base import Method
from oodbench.posthoc.images import Images
from oodbench.posthoc.suitability import overrides

if TYPE_CHECKING:
    from oodbench.training.combined import Network
    from oodbench.training.models import Classifier


class Averaging(Method):
    """The base of methods whose result is one model, which costs what the picked one does."""

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        if overrides(algorithm, "forward", "infer"):
            raise UserError(f"{cls.name()} averages a featurizer and a classifier, and {algorithm} predicts otherwise")
        if any(draw["tuning"] == "lora" for draw in draws):
            raise UserError(f"{cls.name()} cannot average LoRA: the mean of its factors is not that of their products")

    def averaged(self, setting: Any) -> Classifier:
        raise NotImplementedError

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        with self.stopwatch.paused():
            model = self.averaged(setting)
        return self.outputs_of(model, images).logits

    def network(self, setting: Any) -> Network:
        from oodbench.training.combined import Network

        return Network([self.averaged(setting)])


def blend(model: Classifier, checkpoint: Path, share: float) -> None:
    """Move the model's weights that share of the way to the checkpoint's, which are read one at a time."""
    from safetensors import safe_open

    with safe_open(checkpoint, "pt") as file:
        for name, weight in model.algorithm.weights().items():
            if name.startswith(("featurizer.", "classifier.")) and weight.is_floating_point():
                weight.lerp_(file.get_tensor(f"weights/{name}").to(weight), share)
