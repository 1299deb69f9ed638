"""NICO++: the same objects in six contexts."""

from typing import ClassVar

from oodbench.datasets.base import DATASETS
from oodbench.datasets.reading.folders import Counts, ImageFolder


@DATASETS.register
class NICOpp(ImageFolder):
    """Zhang et al., NICO++: Towards Better Benchmarking for Domain Generalization, CVPR 2023. Its public contexts."""

    counts: ClassVar[Counts] = dict.fromkeys(["autumn", "dim", "grass", "outdoor", "rock", "water"])
    n_classes = 60
    folder_names = ("NICO_DG", "NICO++", "NICO")
    steps = 10_000
