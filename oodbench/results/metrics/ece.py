"""Expected calibration error: Guo et al., On Calibration of Modern Neural Networks, ICML 2017."""

import numpy as np

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions

BINS = 15


@metric("expected calibration error", lower_is_better=True)
def ece(predictions: Predictions) -> float:
    confidence, weights = predictions.confidence, predictions.weights
    # A bin includes its upper edge.
    excess = np.bincount(np.ceil(BINS * confidence).astype(np.intp), weights * (confidence - predictions.hits))
    return float(np.abs(excess).sum() / weights.sum())
