"""The area under the ROC curve. With more than two classes, the mean of each present class against the rest."""

import math

import numpy as np

from oodbench.results.metrics.base import metric
from oodbench.results.predictions import Predictions


@metric("AUROC", needs_probabilities=True)
def auroc(predictions: Predictions) -> float:
    probabilities, labels = predictions.probabilities, predictions.labels
    present = np.flatnonzero(np.bincount(labels))
    if len(present) < 2:
        return math.nan
    classes = [1] if predictions.n_classes == 2 else present
    return float(np.mean([_area(probabilities[:, own], labels == own, predictions.weights) for own in classes]))


def _area(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    order = np.argsort(scores[~positive])
    negatives, own = scores[~positive][order], scores[positive]
    below = np.concatenate([[0], np.cumsum(weights[~positive][order])])
    beaten = (below[negatives.searchsorted(own, "left")] + below[negatives.searchsorted(own, "right")]) / 2
    return float(beaten @ weights[positive] / (weights[positive].sum() * below[-1]))
