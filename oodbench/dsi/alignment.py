"""A classifier's head, refitted on another view of its training images, such as their transfers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
from oodbench.training.combined import Network
from oodbench.training.evaluation import EVALUATION_BATCH
from oodbench.training.models import Classifier

_ITERATIONS = 200


@dataclass(frozen=True)
class Head:
    """A linear function of the features that is added to the classifier's own logits.

    That suits any algorithm's head, and what few images cannot determine stays as it was trained.
    """

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, outputs: Iterable[tuple[Tensor, Tensor]], labels: Tensor) -> Self:
        """Logistic regression on batches of the classifier's features and logits.

        The features are scaled to a mean variance of one, and the weights have a standard normal prior.
        """
        features, logits = (torch.cat(parts).float() for parts in zip(*outputs, strict=True))
        centre = features.mean(dim=0)
        scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
        inputs = F.pad((features - centre) / scale, (0, 1), value=1.0)
        weights = torch.zeros(logits.shape[1], inputs.shape[1], requires_grad=True)
        optimizer = torch.optim.LBFGS([weights], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(logits + inputs @ weights.T, labels, reduction="sum") + weights.square().sum() / 2
            loss.backward()
            return loss

        optimizer.step(objective)
        weight = weights.detach()[:, :-1] / scale
        return cls(weight, weights.detach()[:, -1] - weight @ centre)

    def __call__(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits + F.linear(features.float(), self.weight.to(logits.device), self.bias.to(logits.device))

    def logits(self, classifier: Classifier, images: Tensor) -> Tensor:
        return self(*outputs_of(classifier, images))

    def save(self, path: Path) -> None:
        save_tree(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise UserError(f"the aligned head {path} is missing; delete transfer/ and launch again")
        return cls(**load_tree(path))


class AlignedNetwork(Network):
    """One view of the image with its own head, perhaps averaged with the original's logits."""

    def __init__(self, model: Classifier, view: Callable[[Tensor], Tensor], head: Head, with_original: bool) -> None:
        super().__init__([model], [view])
        self.head, self.with_original = head, with_original

    def forward(self, images: Tensor) -> Tensor:
        infer = self.models[0].algorithm.infer
        aligned = self.head(*infer(self.views[0](images)))
        return (aligned + infer(images)[1]) / 2 if self.with_original else aligned


def head_path(folder: Path, source: int, start_time: float) -> Path:
    """Within a folder of logits."""
    return folder / "heads" / f"source{source}-{start_time}.safetensors"


@torch.no_grad()
def outputs_of(classifier: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    """Features and logits, on the CPU."""
    batches = images.to(classifier.device).split(EVALUATION_BATCH)
    features, logits = zip(*map(classifier.algorithm.infer, batches), strict=True)
    return torch.cat(features).cpu(), torch.cat(logits).cpu()
