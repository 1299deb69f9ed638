"""What a dataset is: named domains of labelled images, and the protocol's defaults for them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from types import MappingProxyType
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
_MAX_SUMMARISED_DOMAINS = 20
_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,100})(?:\.0+|,00?)?")


class Caution(Settings):
    """What makes some cells' figures untrustworthy. Tables show it in every format."""

    text: str
    target: int | None = None
    """It concerns only cells that test on this domain."""
    source: int | None = None
    """It concerns only cells that train on this domain."""
    training: str | None = None
    """It concerns only cells whose training domains have this `training_key`."""

    def concerns(self, train_envs: Sequence[int], target: int | None) -> bool:
        if self.target not in (None, target) or self.source not in (None, *train_envs):
            return False
        return self.training is None or self.training == training_key(train_envs)


def training_key(train_envs: Sequence[int]) -> str:
    """Short, however many domains there are."""
    return digest(sorted(train_envs))[:8]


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
    """Each image's file's, cut to an int64."""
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
    bit_depth: int = 16
    """How many bits of its 16-bit files are in use. Pictures to predict must be decoded with it."""

    def summary(self, name: str) -> str:
        if len(self.domains) > _MAX_SUMMARISED_DOMAINS:
            counts = [len(domain) for domain in self.domains]
            spread = f"{len(counts)} domains of {min(counts):,} to {max(counts):,}"
            return f"{name}: {len(self.classes)} classes; {sum(counts):,} images in {spread}"
        sizes = ", ".join(f"{domain.name} {len(domain):,}" for domain in self.domains)
        return f"{name}: {len(self.classes)} classes; {sizes}"


class DatasetOptions(Settings):
    image_size: int | None = Field(None, ge=8, le=1024)
    bit_depth: int | None = Field(None, ge=8, le=16)
    """Of the data in 16-bit files. By default it follows from the brightest value in the dataset."""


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
    stated_parts: Mapping[str, set[int]] = MappingProxyType({})
    """Which of TRAIN, VALIDATION and TEST the user's file gives each domain. A sweep's defaults follow them."""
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
        """Text is a name. A number is a position, unless there is no such position or the domains are numbered."""
        by_name, by_number = self._domain_lookup
        if isinstance(domain, int) and 0 <= domain < len(self.domain_names) and not self._is_numbered:
            return domain
        found = by_name.get(name_key(str(domain)), by_number.get(domain) if isinstance(domain, int) else None)
        if found is None:
            error = unknown(f"{self.name} domain", domain, self.domain_names)
            is_number = isinstance(domain, int) and self._is_numbered
            raise error.hinted("Domains are named by numbers here, so a number is no position.") if is_number else error
        return found

    @cached_property
    def _domain_lookup(self) -> tuple[dict[str, int], dict[int, int]]:
        by_name = {name_key(n): env for names in (self.abbreviations, self.domain_names) for env, n in enumerate(names)}
        numbers = [whole_number(name) for name in self.domain_names]
        return by_name, {number: env for env, number in enumerate(numbers) if number is not None}

    @cached_property
    def _is_numbered(self) -> bool:
        """Whether some number is one domain's name and another's position."""
        return any(0 <= n < len(self.domain_names) and n != env for n, env in self._domain_lookup[1].items())


DATASETS: Registry[Dataset] = Registry("dataset")


def generated_fingerprint(dataset: Dataset, inputs: str, parameters: dict[str, Any], published: dict[str, Any]) -> str:
    """`inputs`, mixed with a plug-in's code and with whichever parameters are not the published ones."""
    changes = {name: value for name, value in parameters.items() if value != published.get(name)}
    code = code_version(type(dataset))
    return digest(inputs, changes, code) if changes or code else inputs


@lru_cache(maxsize=4096)
def name_key(name: str) -> str:
    """Equal for the spellings of one name: `Real World`, `real_world`, `RealWorld`.

    Separators next to a digit stay, so that `-90` is not `90` nor `1_12` `11_2`.
    """
    folded = unicodedata.normalize("NFKC", name).strip().rstrip(".").casefold()
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])", "", folded)


def whole_number(name: str) -> int | None:
    """Of `7`, `007` or `7.0`."""
    return int(found[1]) if (found := _WHOLE_NUMBER.fullmatch(name)) else None


def some_of(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def refuse_twins(kind: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if name_key(name) in seen:
            raise UserError(f"the {kind} {seen[name_key(name)]!r} and {name!r} differ only in spelling")
        seen[name_key(name)] = name
