"""The mean recall of the classes that have an image."""

from oodbench.results.metrics.base import accuracy_by, metric
from oodbench.results.predictions import Predictions


@metric("balanced accuracy")
def balanced_accuracy(predictions: Predictions) -> float:
    return float(accuracy_by(predictions.labels, predictions).mean())
