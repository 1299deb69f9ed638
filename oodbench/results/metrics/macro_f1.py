"""The mean F1 of the classes that are true or predicted, as in scikit-learn. WILDS counts only the true ones."""

import numpy as np

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions


@metric("macro-F1")
def macro_f1(predictions: Predictions) -> float:
    n_classes, weights, answered = predictions.n_classes, predictions.weights, predictions.predicted >= 0
    right = np.bincount(predictions.labels, weights * predictions.hits, n_classes)
    true = np.bincount(predictions.labels, weights, n_classes)
    either = true + np.bincount(predictions.predicted[answered], weights[answered], n_classes)
    return float((2 * right[either > 0] / either[either > 0]).mean())
