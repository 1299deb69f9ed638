"""The lowest accuracy of the groups that have an image."""

import math

from oodbench.results.metrics.base import accuracy_by, metric
from oodbench.results.predictions import Predictions


@metric("worst-group accuracy", needs_groups=True)
def worst_group(predictions: Predictions) -> float:
    return float(min(accuracy_by(predictions.groups, predictions), default=math.nan))
