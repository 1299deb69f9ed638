"""Datasets of WILDS (Koh et al., ICML 2021), read from its folders without its package."""

from oodbench.core.registry import import_all

import_all(__name__, __path__)
