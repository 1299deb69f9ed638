"""Trained models as one module."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from oodbench.training.models import Classifier


class Network(nn.Module):
    """From images in [0, 1] to logits. Every model classifies every view, and `combine` joins the stacked logits."""

    def __init__(
        self,
        models: Sequence[Classifier],
        views: Sequence[Callable[[Tensor], Tensor]] = (lambda images: images,),
        combine: Callable[[Tensor], Tensor] = lambda logits: logits.mean(dim=0),
    ) -> None:
        super().__init__()
        self.models, self.views, self.combine = models, views, combine
        self.blueprint, self.device = models[0].blueprint, models[0].device
        self.members = nn.ModuleList(model.algorithm.modules() for model in models)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        logits = [model.algorithm.infer(view(images))[1] for model in self.models for view in self.views]
        return self.combine(torch.stack(logits))
