"""Variation and informativeness of features (Ye et al., NeurIPS 2021)."""

from oodbench.variation.directions import sup_variation
from oodbench.variation.measures import Measures, default_bandwidth, measure

__all__ = ["Measures", "default_bandwidth", "measure", "sup_variation"]
