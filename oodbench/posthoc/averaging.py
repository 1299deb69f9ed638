"""What the methods that average weights share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oodbench.compute import interruption
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.hparams import Hparams
from oodbench.posthoc.base import Method
from oodbench.posthoc.images import Images
from oodbench.posthoc.suitability import overrides
from oodbench.results.posthoc import Member

if TYPE_CHECKING:
    from oodbench.training.combined import Network
    from oodbench.training.models import Classifier


class Averaging(Method):
    """The base of methods whose result is one model, which costs what the picked one does."""

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        if overrides(algorithm, "forward", "infer"):
            raise UserError(f"{cls.name()} averages a featurizer and a classifier, and {algorithm} predicts otherwise")

    def averaged(self, setting: Any) -> Classifier:
        raise NotImplementedError

    def logits(self, images: Images, setting: Any) -> torch.Tensor:
        with self.stopwatch.paused():
            model = self.averaged(setting)
        return self.outputs_of(model, images).logits

    def network(self, setting: Any) -> Network:
        from oodbench.training.combined import Network

        return Network([self.averaged(setting)])

    def start_from(self, member: Member) -> Classifier:
        """A copy to blend others into. LoRA is merged, as the mean of its factors is not that of their products."""
        if self._has_lora:
            return self.load(member).merged()
        model = self.copy(merged=False)  # Loading would hold the file's weights beside the new network's.
        self.blend(model, member, 1.0)
        return model

    def blend(self, model: Classifier, member: Member, share: float) -> None:
        """Move the model's weights that share of the way to the member's."""
        from safetensors import safe_open

        interruption.check()
        merged = self.start_from(member).algorithm.weights() if self._has_lora else None
        with safe_open(member.checkpoint(self.root), "pt") as file:
            for name, weight in model.algorithm.weights().items():
                if name.startswith(("featurizer.", "classifier.")) and weight.is_floating_point():
                    weight.lerp_((merged[name] if merged else file.get_tensor(f"weights/{name}")).to(weight), share)

    @property
    def _has_lora(self) -> bool:
        return self.model.blueprint.hparams.get("tuning") == "lora"
