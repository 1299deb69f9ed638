"""Ramé et al., Diverse Weight Averaging for Out-of-Distribution Generalization, NeurIPS 2022."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.hparams import Hparams
from oodbench.networks import has_frozen_backbone
from oodbench.posthoc.averaging import Averaging
from oodbench.posthoc.base import METHODS, Fitted
from oodbench.posthoc.images import Source
from oodbench.posthoc.suitability import lacks_batch_norm

if TYPE_CHECKING:
    from oodbench.training.models import Classifier

_SAME_IN_ALL_RUNS = (
    *("backbone", "pretrained", "nonlinear_classifier", "tuning", "head_init", "prompts", "class_names"),
    *("adapter_reduction", "adapter_ratio"),
)


@METHODS.register
class DiWA(Averaging):
    registry_name = "diwa"
    takes = "cell"

    class Setting(Settings):
        soup: Literal["uniform", "restricted"] = "uniform"

    @classmethod
    def check(cls, setting: Any, algorithm: str, draws: Sequence[Hparams]) -> None:
        super().check(setting, algorithm, draws)
        for name in (name for name in _SAME_IN_ALL_RUNS if len({draw[name] for draw in draws}) > 1):
            raise UserError(f"diwa needs runs that start from the same weights, and these differ in {name}")
        for draw in draws:
            if not (draw["shared_head"] or (draw["head_init"] == "zero_shot" and draw["tuning"] != "adapter")):
                raise UserError("diwa needs runs that start from the same head; set shared_head = true under hparams")
            if not (draw["freeze_bn"] or has_frozen_backbone(draw) or lacks_batch_norm(draw["backbone"])):
                raise UserError("diwa needs freeze_bn = true: no run's BatchNorm statistics fit the mean weights")

    def fit(self, setting: Any, source: Source) -> Fitted:
        """Which members go in. The rule's own ranking is not used, since the oracle's comes from test labels."""
        if setting.soup == "uniform":
            return {"kept": torch.arange(len(self.members))}
        ranked = sorted(self.members, key=lambda member: (-source.recorded_score(member), member.run_id))
        kept, soup = ranked[:1], self.start_from(ranked[0])

        def score() -> float:
            return source.score(lambda images: self.outputs_of(soup, images).logits)

        best = score()
        for member in ranked[1:]:
            self.blend(soup, member, 1 / (len(kept) + 1))
            if (with_it := score()) >= best:
                kept, best = [*kept, member], with_it
            else:
                self.blend(soup, member, -1 / len(kept))  # Takes it out, with no copy to keep.
        return {"kept": torch.tensor([self.members.index(member) for member in kept])}

    def averaged(self, setting: Any) -> Classifier:
        first, *others = (self.members[position] for position in self.fitted(setting)["kept"].tolist())
        soup = self.start_from(first)
        for count, member in enumerate(others, start=2):
            self.blend(soup, member, 1 / count)
        return soup
