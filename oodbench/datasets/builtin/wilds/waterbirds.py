"""Waterbirds: land and water birds, pasted mostly on the background that suits them."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from oodbench.datasets.base import DATASETS
from oodbench.datasets.builtin.wilds.base import OfficialOptions, OfficialSplits, Table

_CLASSES = ("landbird", "waterbird")
_GROUPS = tuple(f"{bird}_on_{background}" for bird in _CLASSES for background in ("land", "water"))
_COUNTS = {"train": 4795, "val": 1199, "test": 5794}


class WaterbirdsOptions(OfficialOptions):
    training_domains: Literal["apart", "pooled"] = "pooled"
    """Drawing equally from the four groups would undo the very correlation that the dataset is about."""


@DATASETS.register
class Waterbirds(OfficialSplits):
    """Sagawa et al., Distributionally Robust Neural Networks for Group Shifts, ICLR 2020.

    Its `val` is balanced like its `test`, so it is a validation domain and no part of the training domain.
    """

    Options = WaterbirdsOptions
    folder_names = ("waterbirds_v1.0", "waterbird_complete95_forest2water2", "waterbirds")
    counts = _COUNTS
    metric = "worst_group"

    def source_names(self) -> Sequence[str]:
        return _GROUPS

    def table(self) -> Table:
        rows = self.columns(self.metadata_file, img_filename=str, y=int, split=int, place=int)
        groups = 2 * rows["y"] + rows["place"]
        splits = np.select([rows["split"] == code for code in range(3)], ["train", "val", "test"], default="")
        return Table(rows["img_filename"], rows["y"], _CLASSES, splits, np.take(_GROUPS, groups), groups, _GROUPS)

    def departures(self) -> list[str]:
        held_out = "holdout_fraction of the training images is held out, whereas WILDS trains on them all"
        reweighted = "every group is drawn equally often, so every algorithm uses the group labels, ERM included"
        return [held_out] if self.pooled else [held_out, reweighted]
