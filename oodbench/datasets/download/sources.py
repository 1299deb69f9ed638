"""Where each dataset can be downloaded, and how its archives become its folder."""

import json
import shutil
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from oodbench.core.errors import UserError


@dataclass(frozen=True)
class Archive:
    name: str
    urls: Sequence[str]
    checksum: str | None = None
    """As `algorithm:digits`. Where none is known, the image counts are the check."""


@dataclass(frozen=True)
class Source:
    folder: str
    archives: Sequence[Archive]
    dataset: str | None
    """The registered dataset that reads the folder."""
    unpack: bool = True
    arrange: Callable[[Path], None] | None = None


def _drive(file_id: str) -> str:
    return f"https://drive.google.com/uc?id={file_id}"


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
    ["https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"],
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
    "VLCS.tar.gz", [_hub("PTeterwak/DomainBed_OOP", "all/VLCS.tar.gz"), _drive("1skwblH1_okBwxWxmRsp9_qi15hyPpxg8")]
)
_OFFICE_HOME = Archive(
    "office_home.zip", [_drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC"), _drive("1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa")]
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
    **{name: Source("MNIST", _MNIST, name, unpack=False) for name in ("ColoredMNIST", "RotatedMNIST")},
}
