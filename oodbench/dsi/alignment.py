"""A classifier's head, refitted on another view of its training images, such as their transfers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from oodbench.compute.tensor_files import load_tree, save_tree
from oodbench.core.errors import UserError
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
    def fit(cls, classifier: Classifier, batches: Iterable[Tensor], labels: Tensor) -> Self:
        """Logistic regression, with a standard normal prior on the weights of features of unit mean variance."""
        features, logits = map(torch.cat, zip(*(_outputs(classifier, batch) for batch in batches), strict=True))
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

    def logits(self, classifier: Classifier, images: Tensor) -> Tensor:
        features, logits = _outputs(classifier, images)
        return logits + F.linear(features, self.weight, self.bias)

    def save(self, path: Path) -> None:
        save_tree(path, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            raise UserError(f"the aligned head {path} is missing; delete transfer/ and launch again")
        return cls(**load_tree(path))


def head_path(folder: Path, source: int, start_time: float) -> Path:
    """Within a folder of logits."""
    return folder / "heads" / f"source{source}-{start_time}.safetensors"


@torch.no_grad()
def _outputs(classifier: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    batches = images.to(classifier.device).split(EVALUATION_BATCH)
    features, logits = zip(*map(classifier.algorithm.infer, batches), strict=True)
    return torch.cat(features).flatten(1).float().cpu(), torch.cat(logits).float().cpu()
