"""Nam et al., Reducing Domain Gap by Reducing Style Bias, CVPR 2021."""

from typing import Any, ClassVar

from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Logs
from oodbench.core.deferred import torch
from oodbench.hparams import Hparam, Space, log10_uniform

_EPSILON = 1e-5


@ALGORITHMS.register
class SagNet(Algorithm):
    space: ClassVar[Space] = {"sag_w_adv": Hparam(0.1, log10_uniform(-2, 1))}
    replayable = True
    acts_on = "features"

    def build(self) -> None:
        self.style_classifier = self.make_classifier()
        self.style_optimizer = self.adam(self.style_classifier.parameters())

    def draw(self, batch: Batch) -> dict[str, Any]:
        orders = {f"{use}_perm": batch.random.permutation(len(batch.y)) for use in ("content", "style", "adversary")}
        return {"content_alpha": batch.random.random(len(batch.y)), **orders}

    def train_step(self, batch: Batch) -> Logs:
        draws = batch.draws

        content, style = _separate(self.featurizer(batch.x))
        mixed_style = style[draws["content_perm"]].lerp(style, draws["content_alpha"].view(-1, 1))
        content_loss = self.label_loss(self.classifier(_combine(content, mixed_style)), batch.y)
        self.descend(content_loss)

        # Training the style classifier leaves the featurizer alone, so one pass serves both phases.
        content, style = _separate(self.featurizer(batch.x))
        logits = self.style_classifier(_combine(content[draws["style_perm"]], style).detach())
        style_loss = self.label_loss(logits, batch.y)
        self.descend(style_loss, self.style_optimizer)

        logits = self.style_classifier(_combine(content[draws["adversary_perm"]].detach(), style))
        adversary_loss = -self.hparams["sag_w_adv"] * logits.log_softmax(dim=1).mean()
        self.descend(adversary_loss)
        return {"loss_c": content_loss, "loss_s": style_loss, "loss_adv": adversary_loss}


def _separate(features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The standardised rows, and their mean and variance side by side."""
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + _EPSILON).sqrt(), torch.cat([mean, variance], dim=1)


def _combine(content: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
    mean, variance = style.split(1, dim=1)
    return content * (variance + _EPSILON).sqrt() + mean
