"""Datasets by name or by path."""

from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.datasets.base import DATASETS, Contents, Dataset, DatasetRef, Domain
from oodbench.datasets.builtin import cdsprites, imagenet, mnist, published
from oodbench.datasets.reading.folders import ImageFolder, OwnFolder
from oodbench.datasets.reading.manifest import Manifest

__all__ = [
    "DATASETS",
    "Contents",
    "Dataset",
    "DatasetRef",
    "Domain",
    "ImageFolder",
    "cdsprites",
    "imagenet",
    "mnist",
    "open_dataset",
    "published",
]


def open_dataset(ref: DatasetRef) -> Dataset:
    """The registered dataset of that name, else the user's folder or CSV file at that path."""
    if ref.name in DATASETS:
        return DATASETS[ref.name](ref)
    places = [Path(ref.name).expanduser(), *([Path(ref.data_dir, ref.name)] if ref.data_dir else [])]
    for place in places:
        if place.exists():
            located = ref.model_copy(update={"name": str(place.absolute())})
            return OwnFolder(located) if place.is_dir() else Manifest(located)
    if len(Path(ref.name).parts) > 1 or Path(ref.name).suffix:
        raise UserError(f"dataset {ref.name} does not exist")
    raise DATASETS.unknown(ref.name).hinted(f"There is no folder {ref.name} either.")
