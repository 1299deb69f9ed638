"""Office-31, and the ten classes that it shares with Caltech-256."""

from typing import ClassVar

from oodbench.datasets.base import DATASETS
from oodbench.datasets.reading.folders import Aliases, Counts, ImageFolder


@DATASETS.register
class Office31(ImageFolder):
    """Saenko et al., Adapting Visual Category Models to New Domains, ECCV 2010."""

    counts: ClassVar[Counts] = {"amazon": 2817, "dslr": 498, "webcam": 795}
    abbreviations = ("A", "D", "W")
    n_classes = 31
    folder_names = ("office31", "office", "domain_adaptation_images")


@DATASETS.register
class OfficeCaltech(ImageFolder):
    """Gong et al., Geodesic Flow Kernel for Unsupervised Domain Adaptation, CVPR 2012."""

    counts: ClassVar[Counts] = {"amazon": 958, "caltech": 1123, "dslr": 157, "webcam": 295}
    abbreviations = ("A", "C", "D", "W")
    n_classes = 10
    folder_names = ("office_caltech", "office_caltech_10", "Office_Caltech_DA_Dataset")
    domain_aliases: ClassVar[Aliases] = {"caltech": ["caltech10"]}
