"""DomainBed's image-folder datasets, with their domains in its order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from oodbench.datasets.base import DATASETS, Contents
from oodbench.datasets.reading.folders import Aliases, Counts, ImageFolder
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.hparams import Hparam, Space, log2_uniform


@DATASETS.register
class PACS(ImageFolder):
    """Li et al., Deeper, Broader and Artier Domain Generalization, ICCV 2017."""

    counts: ClassVar[Counts] = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}
    abbreviations = ("A", "C", "P", "S")
    n_classes = 7
    folder_names = ("PACS", "kfold", "Homework3-PACS")


@DATASETS.register
class VLCS(ImageFolder):
    """Fang, Xu and Rockmore, Unbiased Metric Learning, ICCV 2013."""

    counts: ClassVar[Counts] = {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376}
    abbreviations = ("C", "L", "S", "V")
    n_classes = 5
    folder_names = ("VLCS",)
    domain_aliases: ClassVar[Aliases] = {"Caltech101": ["CALTECH"], "SUN09": ["SUN"], "VOC2007": ["PASCAL"]}


@DATASETS.register
class OfficeHome(ImageFolder):
    """Venkateswara et al., Deep Hashing Network for Unsupervised Domain Adaptation, CVPR 2017."""

    counts: ClassVar[Counts] = {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357}
    abbreviations = ("A", "C", "P", "R")
    n_classes = 65
    folder_names = ("office_home", "OfficeHomeDataset_10072016", "office_home_dg")
    class_spellings = """
        Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair Clipboards
        Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet Flipflops Flowers Folder
        Fork Glasses Hammer Helmet Kettle Keyboard Knives Lamp_Shade Laptop Marker Monitor Mop Mouse Mug
        Notebook Oven Pan Paper_Clip Pen Pencil Postit_Notes Printer Push_Pin Radio Refrigerator Ruler
        Scissors Screwdriver Shelf Sink Sneakers Soda Speaker Spoon TV Table Telephone ToothBrush Toys
        Trash_Can Webcam
    """.split()  # noqa: SIM905


@DATASETS.register
class TerraIncognita(ImageFolder):
    """Beery, Van Horn and Perona, Recognition in Terra Incognita, ECCV 2018."""

    counts: ClassVar[Counts] = {"location_100": 4879, "location_38": 9767, "location_43": 4020, "location_46": 6122}
    abbreviations = ("L100", "L38", "L43", "L46")
    n_classes = 10
    folder_names = ("terra_incognita",)


@DATASETS.register
class DomainNet(ImageFolder):
    """Peng et al., Moment Matching for Multi-Source Domain Adaptation, ICCV 2019.

    The counts are DomainBed's, after it deletes 9,431 duplicates.
    """

    counts: ClassVar[Counts] = {
        "clipart": 48129,
        "infograph": 51605,
        "painting": 72266,
        "quickdraw": 172500,
        "real": 172947,
        "sketch": 69128,
    }
    abbreviations = ("clip", "info", "paint", "quick", "real", "sketch")
    n_classes = 345
    folder_names = ("domain_net",)
    class_spellings = ("The_Eiffel_Tower", "The_Great_Wall_of_China", "The_Mona_Lisa")
    checkpoint_freq = 1000
    hparams: ClassVar[Space] = {**PHOTO_HPARAMS, "batch_size": Hparam(32, log2_uniform(3, 5), minimum=1)}
    duplicates: ClassVar[Sequence[int]] = (704, 1596, 3493, 0, 2380, 1258)

    def load(self, trial_seed: int) -> Contents:
        contents = super().load(trial_seed)
        extra = [len(domain) - size for domain, size in zip(contents.domains, self.expected_sizes, strict=True)]
        if extra == list(self.duplicates):
            treatment = (
                "are kept, so splits and scores differ from DomainBed's. docs/built-in-datasets.md has the remedy"
            )
        else:
            treatment = "may or may not be in this copy" if any(extra) else "are not in this copy"
        remark = f"going by the counts, the {sum(self.duplicates):,} duplicates that DomainBed deletes {treatment}"
        return replace(contents, remarks=[*contents.remarks, remark])


@DATASETS.register
class SVIRO(ImageFolder):
    """Dias Da Cruz et al., SVIRO: Synthetic Vehicle Interior Rear Seat Occupancy, WACV 2020."""

    counts: ClassVar[Counts] = dict.fromkeys(
        ["aclass", "escape", "hilux", "i3", "lexus", "tesla", "tiguan", "tucson", "x5", "zoe"]
    )
    folder_names = ("sviro", "SVIRO_DOMAINBED")
