"""Where each dataset can be downloaded, and how its archives become its folder."""

import json
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.datasets import DATASETS


@dataclass(frozen=True)
class Archive:
    name: str
    urls: Sequence[str]
    """Tried in order: the publisher's own link first, where one is known, then other people's copies."""
    checksum: str | None = None
    """As `algorithm:digits`. Where none is known, the image counts are the check."""


@dataclass(frozen=True)
class Source:
    folder: str
    archives: Sequence[Archive]
    dataset: str | None
    """The registered dataset that reads the folder. None if the folder is only a part of one."""
    unpack: bool = True
    arrange: Callable[[Path], None] | None = None
    marker: str | None = None
    """A path that the right archive holds, at any depth."""


def _drive(file_id: str) -> str:
    return f"https://drive.google.com/uc?id={file_id}"


def _old_drive(file_id: str, resource_key: str) -> list[str]:
    """Drive's older files may need their key, which gdown drops from the usual form of link."""
    keyed = f"https://drive.usercontent.google.com/download?id={file_id}&resourcekey={resource_key}&confirm=t"
    return [keyed, _drive(file_id)]


def _codalab(bundle: str) -> str:
    return f"https://worksheets.codalab.org/rest/bundles/{bundle}/contents/blob/"


def _hub(dataset: str, path: str) -> str:
    return f"https://huggingface.co/datasets/{dataset}/resolve/main/{path}"


def _files(bases: Sequence[str], algorithm: str, checksums: dict[str, str]) -> list[Archive]:
    return [
        Archive(Path(path).name, [base + path for base in bases], f"{algorithm}:{digits}" if digits else None)
        for path, digits in checksums.items()
    ]


_TERRA_LOCATIONS = {"38", "43", "46", "100"}
_TERRA_CLASSES = {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}


def _sort_camera_traps(folder: Path) -> None:
    """Four locations and ten classes of Caltech Camera Traps, by its annotations."""
    images, annotations = folder / "eccv_18_all_images_sm", folder / "eccv_18_annotation_files"
    for path in sorted(annotations.glob("*.json")):
        part = json.loads(path.read_bytes())
        by_id = {image["id"]: image for image in part["images"]}
        names = {category["id"]: category["name"] for category in part["categories"]}
        for annotation in part["annotations"]:
            image, name = by_id[annotation["image_id"]], names[annotation["category_id"]]
            if str(image["location"]) in _TERRA_LOCATIONS and name in _TERRA_CLASSES:
                destination = folder / f"location_{image['location']}" / name
                destination.mkdir(parents=True, exist_ok=True)
                shutil.copy(images / Path(image["file_name"]).name, destination)
    shutil.rmtree(images)
    shutil.rmtree(annotations)


def _unpack_classes(folder: Path) -> None:
    """ImageNet's training archive holds one archive per class."""
    inner = sorted(folder.glob("*.tar"))
    if not inner:
        raise UserError("that archive holds no archives of ImageNet's classes")
    for path in inner:
        with tarfile.open(path) as archive:
            archive.extractall(folder / "train" / path.stem, filter="data")
        path.unlink()


_MNIST = _files(
    [
        "http://yann.lecun.com/exdb/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ],
    "md5",
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
)
_DOMAIN_NET = _files(
    ["http://csr.bu.edu/ftp/visda/2019/multi-source/"],
    "sha256",
    {
        "groundtruth/clipart.zip": "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
        "infograph.zip": "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa",
        "groundtruth/painting.zip": "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
        "quickdraw.zip": "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84",
        "real.zip": "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
        "sketch.zip": "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
    },
)
_CAMERA_TRAPS = _files(
    ["https://storage.googleapis.com/public-datasets-lila/caltechcameratraps/"],
    "",
    {"eccv_18_all_images_sm.tar.gz": "", "eccv_18_annotations.tar.gz": ""},
)
_PACS = Archive(
    "PACS.zip",
    [
        _drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"),
        _drive("1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE"),
        _hub("PTeterwak/DomainBed_OOP", "all/PACS.tar.gz"),
    ],
)
_VLCS = Archive(
    "VLCS.tar.gz", [_drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8"), _hub("PTeterwak/DomainBed_OOP", "all/VLCS.tar.gz")]
)
_OFFICE_HOME = Archive(
    "office_home.zip",
    [
        *_old_drive("0B81rNlvomiwed0V1YUxQdC1uOTg", "0-2SNWq0CDAuWOBRRBL7ZZsw"),
        _drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"),
        _drive("1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa"),
    ],
)
_IMAGENET = Archive("ILSVRC2012_img_train.tar", [], "md5:1d675b47d978889d74fa0da5fadfb00e")
_IMAGENET_R = Archive(
    "imagenet-r.tar",
    ["https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar"],
    "md5:a61312130a589d0ca1a8fca1f2bd3337",
)
_IMAGENET_SKETCH = Archive(
    "ImageNet-Sketch.zip",
    [_drive("1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA"), _hub("songweig/imagenet_sketch", "data/ImageNet-Sketch.zip")],
    "sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed",
)
_OFFICE_31 = Archive(
    "domain_adaptation_images.tar.gz", _old_drive("0B4IapRTv9pJ1WGZVd1VDMmhwdlE", "0-gNMHVtZfRAyO_t2_WrOunA")
)
_OFFICE_CALTECH = Archive(
    "office_caltech.zip", ["https://github.com/ChristophRaab/Office_Caltech_DA_Dataset/archive/HEAD.zip"]
)
_SPAWRIOUS = Archive("spawrious224.tar.gz", ["https://www.dropbox.com/s/e40j553480h3f3s/spawrious224.tar.gz?dl=1"])
_CAMELYON = Archive("camelyon17_v1.0.tar.gz", [_codalab("0xe45e15f39fb54e9d9e919556af67aabe")])
_FMOW = Archive("fmow_v1.1.tar.gz", [_codalab("0xaec91eb7c9d548ebb15e1b5e60f966ab")])
_IWILDCAM = Archive("iwildcam_v2.0.tar.gz", [_codalab("0x6313da2b204647e79a14b468131fcd64")])
_WATERBIRDS = Archive(
    "waterbird_complete95_forest2water2.tar.gz",
    [
        "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz",
        _codalab("0x505056d5cdea4e4eaa0e242cbfe2daa4"),
    ],
)
_MNIST_M = Archive("mnist_m.tar.gz", _old_drive("0B_tExHiYS-0veklUZHFYT19KYjg", "0-DE7ivVVSn8PwP9fdHvSUfA"))
_SVHN = _files(
    ["http://ufldl.stanford.edu/housenumbers/"], "md5", {"test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3"}
)
_USPS = _files(
    ["https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/"],
    "md5",
    {"usps.t.bz2": "8ea070ee2aca1ac39742fdd1ef5ed118"},
)
_SYN = Archive("SynthDigits.zip", [_drive("0B9Z4d7lAwbnTSVR1dEFSRUFxOUU")])

SOURCES: dict[str, Source] = {
    "PACS": Source("PACS", [_PACS], "PACS"),
    "VLCS": Source("VLCS", [_VLCS], "VLCS"),
    "OfficeHome": Source("office_home", [_OFFICE_HOME], "OfficeHome"),
    "TerraIncognita": Source("terra_incognita", _CAMERA_TRAPS, "TerraIncognita", arrange=_sort_camera_traps),
    "DomainNet": Source("domain_net", _DOMAIN_NET, "DomainNet"),
    "SVIRO": Source("sviro", [Archive("sviro.zip", ["https://sviro.kl.dfki.de/?wpdmdl=1731"])], "SVIRO"),
    "ImageNet": Source("imagenet", [_IMAGENET], None, arrange=_unpack_classes),
    "ImageNetR": Source("imagenet-r", [_IMAGENET_R], "ImageNetR"),
    "ImageNetSketch": Source("imagenet-sketch", [_IMAGENET_SKETCH], "ImageNetSketch"),
    "CdSprites-5": Source(
        "cdsprites", [Archive("cdsprites.zip", ["https://yugeten.github.io/files/cdsprites.zip"])], "CdSprites-5"
    ),
    **{name: Source("MNIST", _MNIST, name, unpack=False) for name in ("ColoredMNIST", "RotatedMNIST", "Digits")},
    "MNIST-M": Source("mnist_m", [_MNIST_M], None, marker="mnist_m_test_labels.txt"),
    "SVHN": Source("svhn", _SVHN, None, unpack=False),
    "USPS": Source("usps", _USPS, None, unpack=False),
    "SYN": Source("syn", [_SYN], None, marker="synth_test_32x32.mat"),
    "Office31": Source("office31", [_OFFICE_31], "Office31"),
    "OfficeCaltech": Source("office_caltech", [_OFFICE_CALTECH], "OfficeCaltech"),
    **{
        name: Source("spawrious224", [_SPAWRIOUS], name, marker="0/beach")
        for name in DATASETS
        if name.startswith("Spawrious")
    },
    **{
        name: Source("camelyon17_v1.0", [_CAMELYON], name, marker="patches") for name in ("Camelyon17", "WILDSCamelyon")
    },
    **{name: Source("fmow_v1.1", [_FMOW], name, marker="rgb_metadata.csv") for name in ("FMoW", "WILDSFMoW")},
    "iWildCam": Source("iwildcam_v2.0", [_IWILDCAM], "iWildCam", marker="categories.csv"),
    "Waterbirds": Source("waterbirds_v1.0", [_WATERBIRDS], "Waterbirds", marker="metadata.csv"),
}
OPTIONAL_PARTS = {"Digits": ("MNIST-M", "SVHN", "USPS", "SYN")}
"""Fetched along with a dataset, which also runs without them."""
