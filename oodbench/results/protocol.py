"""What runs must have in common to be compared in one table."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from oodbench.core.hashing import digest
from oodbench.core.settings import Settings
from oodbench.datasets.base import Caution
from oodbench.datasets.corruptions import Corruption

NETWORK_HPARAMS = (
    "backbone",
    "pretrained",
    "freeze_bn",
    "frozen_stages",
    "nonlinear_classifier",
    "data_augmentation",
    "class_balanced",
)
"""Hyperparameters that belong to the protocol, not to the search."""
OPTIONAL_NETWORK_HPARAMS = {"tuning": "full", "head_init": "random"}
"""More of them. A protocol leaves them out at these values."""

Precision = Literal["auto", "bf16", "fp32"]
Distance = Literal["total_variation", "symmetric_kl", "l2"]
VariationSamples = Literal["validation", "training"]
Task = Literal["domain_generalization", "domain_adaptation"]
_DESCRIPTIVE: dict[str, Any] = dict.fromkeys(
    ["differences", "cautions", "validation_domain", "stated_split", "bit_depth"], True
)
"""These follow from the data, so they are no part of a key."""
DEFAULT_DELTA = 0.3
MIN_BF16_IMAGE_SIZE = 17
"""Smaller images shrink to one pixel before a strided convolution, where oneDNN's bf16 gradients are garbage."""


class Protocol(Settings):
    dataset: str
    data: str
    """The fingerprint of the images and labels."""
    domains: list[str]
    origin: str = "files"
    differences: list[str] = Field(default_factory=list)
    image_size: int | None = None
    network: dict[str, Any]
    steps: int | None
    checkpoint_freq: int | None
    first_checkpoint: int = 0
    holdout_fraction: float
    max_test_images: int | None = None
    max_validation_images: int | None = None
    precision: Precision = "fp32"
    variation_distance: Distance = "total_variation"
    variation_samples: VariationSamples = "validation"
    validation_envs: list[int] = Field(default_factory=list)
    """Domains that the sweep sets aside, whole, for validation."""
    validation_domain: str | None = None
    """The dataset's own, of which the held-out split validates."""
    stated_split: bool = False
    """The data comes with its own split."""
    bit_depth: int = 16
    """What the values in 16-bit files count up to."""
    corruption: Corruption | None = None
    """Of the test images. It belongs to a table, and is never in a run's own protocol."""
    task: Task = "domain_generalization"
    uda_holdout_fraction: float = 0.0
    """The share of a test domain's in-split that is set aside, unlabelled."""
    cautions: list[Caution] = Field(default_factory=list)
    harness: Literal["oodbench", "DomainBed"] = "oodbench"

    @property
    def validating_envs(self) -> list[int]:
        return self.validation_envs or [env for env, name in enumerate(self.domains) if name == self.validation_domain]

    @cached_property
    def key(self) -> str:
        """Leaves out defaults, so that a field added later does not orphan finished runs."""
        return digest(self.model_dump(exclude_defaults=True, exclude=_DESCRIPTIVE))

    @cached_property
    def table_key(self) -> str:
        """Format 1 kept a checksum of the weights in `network`. That is a recipe's business, not a table's."""
        return digest(self.model_dump(exclude_defaults=True, exclude=_DESCRIPTIVE | {"network": {"weights"}}))


def network_of(hparams: Mapping[str, Any]) -> dict[str, Any]:
    optional = {
        name: hparams[name] for name, usual in OPTIONAL_NETWORK_HPARAMS.items() if hparams.get(name, usual) != usual
    }
    return {name: hparams[name] for name in NETWORK_HPARAMS if name in hparams} | optional
