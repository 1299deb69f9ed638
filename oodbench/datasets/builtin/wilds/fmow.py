"""Functional Map of the World: land use in satellite images, over sixteen years and five regions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import DATASETS, Contents
from oodbench.datasets.builtin.wilds.base import OfficialSplits, Table, WildsFolder, miscounts

_FIRST_YEAR, _VALIDATION_YEAR, _TEST_YEAR = 2002, 2013, 2016
_NO_REGION = "Other"
_COUNTS = {"train": 76_863, "id_val": 11_483, "val": 19_915, "test": 22_108}


class _FMoW(WildsFolder):
    """Christie et al., Functional Map of the World, CVPR 2018."""

    folder_names = ("fmow_v1.1", "fmow")
    metadata_file = "rgb_metadata.csv"

    def regional_table(self) -> Table:
        """Its groups are the regions, `Other` included, numbered as WILDS numbers them: by first appearance."""
        import pandas as pd

        rows = self.columns(self.metadata_file, split=str, category=str, country_code=str, timestamp=str)
        countries = self.columns("country_code_mapping.csv", **{"alpha-3": str, "region": str})
        region_of = dict(zip(countries["alpha-3"], countries["region"], strict=True))
        regions, region_names = pd.factorize(np.array([region_of.get(c) or _NO_REGION for c in rows["country_code"]]))
        labels, classes = pd.factorize(rows["category"], sort=True)
        times = pd.to_datetime(rows["timestamp"], format="ISO8601", utc=True, errors="coerce")
        # Sequestered rows have no image, but count in the numbering of files and regions.
        kept = np.flatnonzero(rows["split"] != "seq")
        if len(undated := kept[times.isna()[kept]]):
            raise UserError(f"{self.root / self.metadata_file}, line {undated[0] + 2}: the timestamp is not a date")
        years, parts = times[kept].year.to_numpy(), rows["split"][kept]
        early, late = years < _VALIDATION_YEAR, years >= _TEST_YEAR
        splits = {
            "train": early & (parts == "train"),
            "id_val": early & (parts == "val"),
            "val": ~early & ~late & (parts == "val"),
            "test": late & (parts == "test"),
        }
        return Table(
            files=np.array([f"images/rgb_img_{row}.png" for row in kept], object),
            labels=labels[kept],
            classes=classes.tolist(),
            splits=np.select(list(splits.values()), list(splits), default=""),
            sources=years.astype(str),
            groups=regions[kept],
            group_names=region_names.tolist(),
        )


@DATASETS.register
class FMoW(_FMoW, OfficialSplits):
    counts = _COUNTS
    metric = "worst_group"

    def source_names(self) -> Sequence[str]:
        return [str(year) for year in range(_FIRST_YEAR, _VALIDATION_YEAR)]

    def table(self) -> Table:
        """The worst region is never `Other`."""
        table = self.regional_table()
        names = sorted(set(table.group_names) - {_NO_REGION})
        renumbered = np.array([names.index(name) if name in names else -1 for name in table.group_names])
        return replace(table, groups=renumbered[table.groups], group_names=names)


@DATASETS.register
class WILDSFMoW(_FMoW):
    """DomainBed's version: every region is a domain, and WILDS's splits and years are ignored."""

    domain_names = tuple(f"region_{number}" for number in range(6))

    def load(self, trial_seed: int) -> Contents:
        table = self.regional_table()
        rows = {name: np.asarray(table.groups) == number for number, name in enumerate(self.domain_names)}
        contents = self.index(replace(table, groups=None, group_names=()), rows)
        legend = ", ".join(map(" is ".join, zip(self.domain_names, table.group_names, strict=False)))
        return replace(contents, differences=miscounts(table, _COUNTS), remarks=[*contents.remarks, legend])
