"""Datasets by name or by path."""

from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.datasets import builtin
from oodbench.datasets.base import DATASETS, Contents, Dataset, DatasetRef, Domain
from oodbench.datasets.reading.folders import ImageFolder, OwnFolder
from oodbench.datasets.reading.lists import Lists, list_files
from oodbench.datasets.reading.manifest import Manifest

__all__ = [
    "DATASETS",
    "Contents",
    "Dataset",
    "DatasetRef",
    "Domain",
    "ImageFolder",
    "builtin",
    "open_dataset",
]


def open_dataset(ref: DatasetRef) -> Dataset:
    """The registered dataset of that name, else the user's folder or CSV file at that path."""
    if ref.name in DATASETS:
        return DATASETS[ref.name](ref)
    places = [Path(ref.name).expanduser(), *([Path(ref.data_dir, ref.name)] if ref.data_dir else [])]
    for place in places:
        if place.exists():
            located = ref.model_copy(update={"name": str(place.absolute())})
            return _open_folder(located) if place.is_dir() else Manifest(located)
    if len(Path(ref.name).parts) > 1 or Path(ref.name).suffix:
        raise UserError(f"dataset {ref.name} does not exist")
    raise DATASETS.unknown(ref.name).hinted(f"There is no folder {ref.name} either.")


def _open_folder(ref: DatasetRef) -> Dataset:
    """Domain folders count before lists that lie beside them, unless the options are those of lists."""
    try:
        return Lists(ref) if "replace_prefix" in ref.options else OwnFolder(ref)
    except UserError:
        if not list_files(Path(ref.name)):
            raise
    return Lists(ref)
