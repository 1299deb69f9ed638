"""Camelyon17: tumours in patches of lymph node slides, from five hospitals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oodbench.datasets.base import DATASETS, Contents
from oodbench.datasets.builtin.wilds.base import OfficialSplits, Table, WildsFolder, miscounts

_HOSPITALS = tuple(f"hospital_{number}" for number in range(5))
_VALIDATION, _TEST = _HOSPITALS[1], _HOSPITALS[2]
_COUNTS = {"train": 302_436, "id_val": 33_560, "val": 34_904, "test": 85_054}


class _Camelyon(WildsFolder):
    """Bándi et al., From Detection of Individual Metastases to Classification of Lymph Node Status, 2019."""

    folder_names = ("camelyon17_v1.0", "camelyon17")

    def table(self) -> Table:
        rows = self.columns(
            self.metadata_file, patient=str, node=int, x_coord=int, y_coord=int, tumor=int, center=int, split=int
        )
        places = zip(*(rows[name].tolist() for name in ("patient", "node", "x_coord", "y_coord")), strict=True)
        # A spreadsheet saves patient 004 as 4.
        slides = ((f"patient_{patient.zfill(3)}_node_{node}", x, y) for patient, node, x, y in places)
        files = [f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png" for slide, x, y in slides]
        hospitals = np.strings.add("hospital_", rows["center"].astype(str))
        # The file divides every hospital into train and id_val, even the two that WILDS holds out.
        splits = np.select(
            [hospitals == _VALIDATION, hospitals == _TEST, rows["split"] == 0, rows["split"] == 1],
            ["val", "test", "train", "id_val"],
            default="",
        )
        return Table(np.array(files, object), rows["tumor"], ("normal", "tumor"), splits, hospitals)


@DATASETS.register
class Camelyon17(_Camelyon, OfficialSplits):
    validation_domain = _VALIDATION
    test_domain = _TEST
    counts = _COUNTS
    default_image_size = 96

    def source_names(self) -> Sequence[str]:
        return [name for name in _HOSPITALS if name not in (_VALIDATION, _TEST)]


@DATASETS.register
class WILDSCamelyon(_Camelyon):
    """DomainBed's version: every hospital is a domain like any other, and WILDS's splits are ignored."""

    domain_names = _HOSPITALS
    expected_sizes = (sum(_COUNTS.values()) // len(_HOSPITALS),) * len(_HOSPITALS)

    def load(self, trial_seed: int) -> Contents:
        table = self.table()
        contents = self.index(table, {name: table.sources == name for name in self.domain_names})
        return replace(contents, differences=miscounts(table, _COUNTS))
