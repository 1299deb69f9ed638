"""Training on ImageNet and testing on one of its renditions."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from oodbench.core.errors import UserError
from oodbench.datasets.base import DATASETS
from oodbench.datasets.reading import layouts
from oodbench.datasets.reading.folders import Counts, ImageFolder

SOURCE_FOLDERS = ("imagenet", "ImageNet1k", "ILSVRC", "ILSVRC2012")
_WNID = re.compile(r"n\d{8}", re.IGNORECASE)


def _holds_classes(folder: Path) -> bool:
    """Kaggle's copy has a like tree of annotations beside the images."""
    classes = [child for child in layouts.subfolders(folder) if _WNID.fullmatch(child.name)]
    return any(layouts.is_image(path) for child in classes[:3] for path in layouts.walk_files(child))


class _ImageNetRendition(ImageFolder):
    checkpoint_freq = 1000
    source_folders: ClassVar[Sequence[str]] = SOURCE_FOLDERS

    def list_files(self, skipped: list[str]) -> dict[str, layouts.FilesByClass]:
        def is_target(folder: Path) -> bool:
            # Some projects move ImageNet-R's files into train/ and test/, which scan_domain joins.
            return _holds_classes(folder) or any(map(_holds_classes, layouts.children_named(folder, ["test"])))

        target = layouts.find_folder(layouts.children_named(self.data_dir, self.folder_names), is_target)
        if target is None:
            raise UserError(f"{self.name} needs {self.data_dir / self.folder_names[0]}/<wnid>/")
        target_files = layouts.scan_domain(target, skipped)
        source_files = self._source_files(self._source_folder(), target_files, skipped)
        return dict(zip(self.domain_names, [source_files, target_files], strict=True))

    def _source_folder(self) -> Path:
        for name in self.source_folders:
            found = layouts.find_folder(
                layouts.children_named(self.data_dir, [name]),
                lambda folder: folder.name.lower() == "train" and _holds_classes(folder),
            )
            if found:
                return found
        raise UserError(f"{self.name} trains on ImageNet: expected {self.data_dir}/imagenet/train/<wnid>/")

    def _source_files(self, folder: Path, target: layouts.FilesByClass, skipped: list[str]) -> layouts.FilesByClass:
        return layouts.scan_domain(folder, skipped)


@DATASETS.register
class ImageNetR(_ImageNetRendition):
    """Hendrycks et al., The Many Faces of Robustness, ICCV 2021. Trains on the 200 matching classes."""

    counts: ClassVar[Counts] = {"ImageNet": None, "ImageNet-R": 30_000}
    test_domain = "ImageNet-R"
    n_classes = 200
    folder_names = ("imagenet-r",)
    source_folders = (*SOURCE_FOLDERS, "imagenet-subset-r200")

    def _source_files(self, folder: Path, target: layouts.FilesByClass, skipped: list[str]) -> layouts.FilesByClass:
        wanted = {name.lower() for name in target if _WNID.fullmatch(name)}
        matching = [child for child in layouts.subfolders(folder) if child.name.lower() in wanted]
        if absent := sorted(wanted - {child.name.lower() for child in matching}):
            raise UserError(f"{folder} lacks {len(absent)} of ImageNet-R's classes, such as {absent[0]}")
        return {child.name: list(filter(layouts.is_image, layouts.walk_files(child))) for child in matching}


@DATASETS.register
class ImageNetSketch(_ImageNetRendition):
    """Wang et al., Learning Robust Global Representations by Penalizing Local Predictive Power, NeurIPS 2019."""

    counts: ClassVar[Counts] = {"ImageNet": 1_281_167, "ImageNet-Sketch": 50_889}
    test_domain = "ImageNet-Sketch"
    n_classes = 1000
    folder_names = ("imagenet-sketch", "sketch")
