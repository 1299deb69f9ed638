"""What the WILDS datasets share: a table of images, divided as WILDS or as DomainBed divides it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import (
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Caution,
    Contents,
    Dataset,
    DatasetOptions,
    DatasetRef,
)
from oodbench.datasets.reading import layouts
from oodbench.datasets.reading.index import Listing, index_listings

_POOLED = "train"
_ROLES = {"train": TRAIN, "id_val": VALIDATION, "val": VALIDATION, "test": TEST}
"""WILDS's splits. Its `id_test` is left out, as no headline figure reads it."""


@dataclass(frozen=True)
class Table:
    """A row for each image, in the order of the metadata file."""

    files: np.ndarray
    """Relative to the dataset's folder."""
    labels: np.ndarray
    classes: Sequence[str]
    splits: np.ndarray
    """WILDS's name for the split; empty for none."""
    sources: np.ndarray
    """The name of the hospital, year, camera or group that WILDS's algorithms treat as the domain."""
    groups: np.ndarray | None = None
    group_names: Sequence[str] = ()


class WildsFolder(Dataset):
    folder_names: ClassVar[Sequence[str]]
    metadata_file: ClassVar[str] = "metadata.csv"

    @cached_property
    def root(self) -> Path:
        starts = layouts.children_named(self.data_dir, self.folder_names)
        if not starts and self.data_dir.name in self.folder_names:
            starts = [self.data_dir]
        root = layouts.find_folder(starts, lambda folder: (folder / self.metadata_file).is_file())
        if root is None:
            raise UserError(
                f"{self.name} is not in {self.data_dir}: expected {self.folder_names[0]}/{self.metadata_file}. "
                "python -m oodbench.download can fetch it"
            )
        return root

    def columns(self, file: str, **types: type) -> dict[str, np.ndarray]:
        """The named columns of one of the dataset's CSV files. Text stays as written: `004`, or Namibia's `NA`."""
        import pandas as pd

        try:
            frame = pd.read_csv(self.root / file, usecols=list(types), dtype=types, keep_default_na=False)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read {self.root / file}: {error}") from None
        return {name: frame[name].to_numpy() for name in types}

    def index(self, table: Table, rows: Mapping[str, np.ndarray], stated_split: np.ndarray | None = None) -> Contents:
        """`rows` has each domain's mask over the table."""
        listings, root = {}, str(self.root)
        for name, mask in rows.items():
            if not mask.any():
                raise UserError(f"{self.root / self.metadata_file} lists no images of {name}")
            listings[name] = Listing(
                [f"{root}/{file}" for file in table.files[mask]],
                table.labels[mask],
                stated_split=None if stated_split is None else stated_split[mask],
                groups=None if table.groups is None else table.groups[mask],
            )
        return index_listings(self, listings, table.classes, table.group_names)


def miscounts(table: Table, published: Mapping[str, int]) -> list[str]:
    return [
        f"WILDS's {split} split has {found:,} images, not the published {count:,}"
        for split, count in published.items()
        if (found := int((table.splits == split).sum())) != count
    ]


class OfficialOptions(DatasetOptions):
    training_domains: Literal["apart", "pooled"] = "apart"


class OfficialSplits(WildsFolder):
    """WILDS's `val` and `test` are one domain each, so that their metric is the official, pooled one."""

    Options: ClassVar[type[OfficialOptions]] = OfficialOptions
    options: OfficialOptions
    validation_domain: str = "val"
    test_domain: str = "test"
    counts: ClassVar[Mapping[str, int]]
    """The published number of images in WILDS's splits."""

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self.pooled = self.options.training_domains == "pooled"
        self.sources = [_POOLED] if self.pooled else list(self.source_names())
        self.domain_names = [*self.sources, self.validation_domain, self.test_domain]
        share = (self.counts["train"] + self.counts.get("id_val", 0)) // len(self.sources)
        self.expected_sizes = [*[share] * len(self.sources), self.counts["val"], self.counts["test"]]

    def source_names(self) -> Sequence[str]:
        """The training domains, where they are kept apart."""
        raise NotImplementedError

    def table(self) -> Table:
        raise NotImplementedError

    def load(self, trial_seed: int) -> Contents:
        table = self.table()
        stated_split = np.array([_ROLES.get(split, UNUSED) for split in table.splits])
        training = np.isin(table.splits, ["train", "id_val"])
        rows = {name: training if self.pooled else training & (table.sources == name) for name in self.sources}
        rows |= {self.validation_domain: table.splits == "val", self.test_domain: table.splits == "test"}
        contents = self.index(table, rows, stated_split)
        differences = miscounts(table, self.counts)
        if strays := int(training.sum()) - sum(int(rows[name].sum()) for name in self.sources):
            differences.append(f"{strays:,} of WILDS's train and id_val images are in no training domain")
        cautions = [*contents.cautions, *(Caution(text=text) for text in self.departures())]
        return replace(contents, differences=differences, cautions=cautions)

    def departures(self) -> list[str]:
        """How training differs from WILDS's, for the tables' notes."""
        uneven = "every training domain is drawn equally often, whereas WILDS's ERM draws every image equally often"
        return [] if self.pooled else [uneven]
