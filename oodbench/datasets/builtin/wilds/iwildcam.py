"""iWildCam: animal species in the photographs of camera traps."""

from collections.abc import Sequence

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import DATASETS
from oodbench.datasets.builtin.wilds.base import OfficialSplits, Table

_COUNTS = {"train": 129_809, "id_val": 7314, "val": 14_961, "test": 42_791}
_CAMERA = "camera_"


@DATASETS.register
class IWildCam(OfficialSplits):
    """Beery, Cole and Gjoka, The iWildCam 2020 Competition Dataset, 2020."""

    registry_name = "iWildCam"
    folder_names = ("iwildcam_v2.0", "iwildcam")
    counts = _COUNTS
    metric = "wilds_macro_f1"
    default_image_size = 448

    def source_names(self) -> Sequence[str]:
        rows = self.columns(self.metadata_file, split=str, location_remapped=int)
        if not len(cameras := np.unique(rows["location_remapped"][rows["split"] == "train"])):
            raise UserError(f"{self.root / self.metadata_file} lists no training images")
        return [f"{_CAMERA}{camera}" for camera in cameras]

    def table(self) -> Table:
        rows = self.columns(self.metadata_file, split=str, location_remapped=int, y=int, filename=str)
        categories = self.columns("categories.csv", y=int, name=str)
        species = dict(zip(categories["y"], categories["name"], strict=True))
        classes = [species.get(label, str(label)) for label in range(rows["y"].max() + 1)]
        cameras = np.strings.add(_CAMERA, rows["location_remapped"].astype(str))
        return Table("train/" + rows["filename"], rows["y"], classes, rows["split"], cameras)
