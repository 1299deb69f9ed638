"""Metrics, one per file. A metric is a pure function of predictions."""

from oodbench.core.registry import import_all
from oodbench.results.metrics.base import METRICS, Metric, check_metric, metric
from oodbench.results.predictions import Predictions

__all__ = ["METRICS", "Metric", "Predictions", "check_metric", "metric"]

import_all(__name__, __path__)
