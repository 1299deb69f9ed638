"""Variation and informativeness of features (Ye et al., NeurIPS 2021)."""

from oodbench.variation.directions import sup_variation
from oodbench.variation.measures import Measures, measure

__all__ = ["Measures", "measure", "sup_variation"]
