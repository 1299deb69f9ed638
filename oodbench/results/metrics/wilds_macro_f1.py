"""The mean F1 of the classes that have a true image, as in WILDS."""

import numpy as np

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions


@metric("macro-F1 over the true classes")
def wilds_macro_f1(predictions: Predictions) -> float:
    n_classes, weights, answered = predictions.n_classes, predictions.weights, predictions.predicted >= 0
    right, true = (np.bincount(predictions.labels, w, n_classes) for w in (weights * predictions.hits, weights))
    predicted = np.bincount(predictions.predicted[answered], weights[answered], n_classes)
    return float((2 * right[true > 0] / (true + predicted)[true > 0]).mean())
