"""The mean negative log probability of the true class, in nats."""

import numpy as np

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions

_SMALLEST = np.finfo(np.float64).eps
"""As in scikit-learn, which caps one image's loss at 36."""


@metric("negative log-likelihood", lower_is_better=True, percent=False)
def nll(predictions: Predictions) -> float:
    losses = -np.log(np.maximum(predictions.label_probability, _SMALLEST))
    return float(losses @ predictions.weights / predictions.weights.sum())
