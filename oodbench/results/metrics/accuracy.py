"""The share of images that are classified correctly."""

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions


@metric("accuracy")
def accuracy(predictions: Predictions) -> float:
    return float(predictions.weights[predictions.hits].sum() / predictions.weights.sum())
