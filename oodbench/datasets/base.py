"""What a dataset is: named domains of labelled images, and the protocol's defaults for them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from oodbench.core.errors import UserError, unknown
from oodbench.core.hashing import digest
from oodbench.core.plugins import code_version
from oodbench.core.registry import Registry
from oodbench.core.settings import Settings
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.hparams import Space

UNUSED, TRAIN, VALIDATION, TEST = range(-1, 3)


class Caution(Settings):
    """What makes some cells' figures untrustworthy. Tables show it in every format."""

    text: str
    target: int | None = None
    """It concerns only cells that test on this domain."""
    source: int | None = None
    """It concerns only cells that train on this domain."""

    def concerns(self, train_envs: Sequence[int], target: int | None) -> bool:
        return self.target in (None, target) and self.source in (None, *train_envs)


class DatasetRef(Settings):
    """Enough to open a dataset again in another process."""

    name: str
    data_dir: str | None = None
    cache_dir: str
    options: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Domain:
    name: str
    labels: np.ndarray
    fingerprint: str
    """Changes whenever an image, a label or their order does."""
    read: Callable[[int], np.ndarray]
    """Image number i as uint8 [height, width, channels]. Called from several threads."""
    sizes: np.ndarray
    """Each image's original width and height."""
    paths: Sequence[str] | None = None
    """Each image's file, where it has one."""
    groups: np.ndarray | None = None
    """Each image's subpopulation, as a position in `Contents.groups`; -1 for none."""
    stated_split: np.ndarray | None = None
    """Each image's TRAIN, VALIDATION, TEST or UNUSED, where the data comes with a split."""
    checksums: np.ndarray | None = None
    """Each image's file's, as 16 bytes."""
    subjects: np.ndarray | None = None
    """Each image's subject, as a number that means the same in every domain; -1 for none."""
    bundles: np.ndarray | None = None
    """Images with one number, in any domain, stay on one side of every split; -1 for those that are free."""

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True)
class Contents:
    classes: Sequence[str]
    domains: Sequence[Domain]
    fingerprint: str
    """The same for every trial, even where the trial seed generates the images."""
    origin: str = "files"
    differences: Sequence[str] = ()
    """How this copy differs from the published dataset. Tables show these."""
    remarks: Sequence[str] = ()
    """What was skipped or is odd. Launching prints these."""
    cautions: Sequence[Caution] = ()
    groups: Sequence[str] = ()
    """The names of the subpopulations, for the worst-group metric."""

    def summary(self, name: str) -> str:
        sizes = ", ".join(f"{domain.name} {len(domain):,}" for domain in self.domains)
        return f"{name}: {len(self.classes)} classes; {sizes}"


class DatasetOptions(Settings):
    image_size: int | None = Field(None, ge=8, le=1024)


class Dataset:
    Options: ClassVar[type[DatasetOptions]] = DatasetOptions
    hparams: ClassVar[Space] = PHOTO_HPARAMS
    steps: ClassVar[int] = 5001
    checkpoint_freq: ClassVar[int] = 300
    channels: ClassVar[int] = 3
    default_image_size: ClassVar[int] = 224
    small_images: ClassVar[bool] = False
    """Some algorithms search other learning rates on such datasets."""
    varies_by_trial: ClassVar[bool] = False
    metric: ClassVar[str] = "accuracy"

    domain_names: Sequence[str] = ()
    abbreviations: Sequence[str] = ()
    test_domain: str | None = None
    """Set where the dataset fixes its own split into training and test domains."""
    test_domains: Sequence[str] = ()
    """Likewise, where one model is tested on several."""
    validation_domain: str | None = None
    expected_sizes: Sequence[int] = ()
    """Images in each domain, where that is known without touching the data. For the dry run's estimates."""

    def __init__(self, ref: DatasetRef) -> None:
        self.ref = ref
        self.name = Path(ref.name).name
        self.options = self.Options.parse(ref.options, "dataset_options")
        self.image_size = self.options.image_size or self.default_image_size

    def load(self, trial_seed: int) -> Contents:
        raise NotImplementedError

    @property
    def data_dir(self) -> Path:
        if self.ref.data_dir is None:
            raise UserError(f"{self.name} needs --data_dir, the folder that holds it")
        if not Path(self.ref.data_dir).is_dir():
            raise UserError(f"the data folder {self.ref.data_dir} does not exist")
        return Path(self.ref.data_dir)

    def domain_index(self, domain: int | str) -> int:
        """A number is a position, unless there is no such position; text is a name."""
        if isinstance(domain, int) and 0 <= domain < len(self.domain_names):
            return domain
        for names in (self.domain_names, self.abbreviations):
            keys = [name_key(name) for name in names]
            if name_key(str(domain)) in keys:
                return keys.index(name_key(str(domain)))
        raise unknown(f"{self.name} domain", domain, self.domain_names)


DATASETS: Registry[Dataset] = Registry("dataset")


def generated_fingerprint(dataset: Dataset, inputs: str, parameters: dict[str, Any], published: dict[str, Any]) -> str:
    """`inputs`, mixed with a plug-in's code and with whichever parameters are not the published ones."""
    changes = {name: value for name, value in parameters.items() if value != published.get(name)}
    code = code_version(type(dataset))
    return digest(inputs, changes, code) if changes or code else inputs


def name_key(name: str) -> str:
    """Equal for the spellings of one name: `Real World`, `real_world`, `RealWorld`.

    Separators next to a digit stay, so that `-90` is not `90` nor `1_12` `11_2`.
    """
    folded = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])", "", folded)


def refuse_twins(kind: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if name_key(name) in seen:
            raise UserError(f"the {kind} {seen[name_key(name)]!r} and {name!r} differ only in spelling")
        seen[name_key(name)] = name
