"""Kim et al., SelfReg: Self-supervised Contrastive Regularization for Domain Generalization, ICCV 2021."""

from typing import Any

from oodbench.algorithms import penalties
from oodbench.algorithms.base import ALGORITHMS, Algorithm, Batch, Objective
from oodbench.core.deferred import F, nn, torch

_FEATURE_WEIGHT = 0.3
_RESNET50_WIDTH = 2048


@ALGORITHMS.register
class SelfReg(Algorithm):
    min_batch_size = 2
    replayable = True
    acts_on = "features"

    def build(self) -> None:
        width = self.n_features
        hidden = width if width == _RESNET50_WIDTH else 2 * width
        layers: list[nn.Module] = []
        for inputs, outputs in [(width, hidden), (hidden, hidden), (hidden, width)]:
            layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs, track_running_stats=False), nn.ReLU()]
        self.projector = nn.Sequential(*layers[:-1])

    def draw(self, batch: Batch) -> dict[str, Any]:
        place_when_sorted = batch.y.argsort(stable=True).argsort()
        return {
            "lambda": batch.random.beta(0.5, 0.5),
            "partner_a": penalties.shuffled_within_class(batch)[place_when_sorted],
            "partner_b": penalties.shuffled_within_class(batch)[place_when_sorted],
        }

    def objective(self, batch: Batch) -> Objective:
        draws = batch.draws
        share = draws["lambda"]

        def pull(values: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
            first, second = anchors[draws["partner_a"]], anchors[draws["partner_b"]]
            return share * F.mse_loss(values, first) + (1 - share) * F.mse_loss(values, second.lerp(first, share))

        features, logits = self.forward(batch.x)
        risk = self.label_loss(logits, batch.y)
        penalty = pull(logits, logits) + _FEATURE_WEIGHT * pull(features, self.projector(features))
        loss = risk + risk.detach().clamp(max=1) * penalty
        return loss, {"loss": loss}
