"""Finding out what a plug-in acts on, by taking a few steps on made-up embeddings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodbench.algorithms.base import Algorithm
from oodbench.algorithms.inputs import Batch, Task
from oodbench.core.errors import UserError
from oodbench.hparams import Hparams

_WIDTH, _CLASSES, _IMAGES, _STEPS = 16, 2, 8, 4


class _StandIn(nn.Module):
    """A featurizer with one parameter, at which gradients can be caught."""

    n_outputs, bf16, compiled = _WIDTH, False, False

    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def shapes_features(kind: type[Algorithm], hparams: Hparams, n_domains: int) -> bool:
    """Whether a gradient reaches the featurizer other than through the classifier."""
    task = Task(_CLASSES, n_domains, 3, lambda _: _StandIn(), torch.device("cpu"), torch.float32, _STEPS)  # type: ignore[arg-type, return-value]
    reached: list[Any] = []
    with torch.random.fork_rng(devices=[]):
        try:
            algorithm = kind(task, hparams | {"batch_size": _IMAGES, "head_init": "random"})
            algorithm.classifier.register_forward_pre_hook(lambda _, inputs: inputs[0].detach().requires_grad_())
            algorithm.featurizer.get_parameter("scale").register_hook(reached.append)
            for step in range(_STEPS):
                labels = torch.arange(n_domains * _IMAGES) % _CLASSES
                algorithm.update(
                    Batch(torch.randn(len(labels), _WIDTH), labels, n_domains, np.random.default_rng(step))
                )
        except UserError:
            raise
        except Exception as error:  # Whatever its code makes of a vector where it expects an image.
            raise UserError(
                f"{kind.__name__} failed on embeddings, which tuning = {hparams['tuning']!r} gives in place of images "
                f"({type(error).__name__}: {error}); use another tuning, or set acts_on in its class to skip this trial"
            ) from error
    return any(gradient is not None for gradient in reached)
