"""One setting of the cascade, and a sweep's DSI variant: a denoiser and the settings to choose among."""

import math
from collections.abc import Sequence
from itertools import combinations, pairwise, product
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from oodbench.core.errors import UserError, unknown
from oodbench.core.settings import Settings
from oodbench.diffusion.settings import DenoiserSettings, Sampler

ORIGINAL, SOURCES = "original", "sources"
MAX_SETTINGS = 2000
CHANGE_NO_RESULT = {"shards", "transfer_batch_size"}
"""The keys of a variant that no id may hold."""


def _rising(times: list[float]) -> list[float]:
    if any(earlier >= later for earlier, later in pairwise(times)):
        raise ValueError("start times should rise")
    return times


StartTimes = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1), AfterValidator(_rising)]
Threshold = Annotated[float, Field(ge=0, le=1)]
Members = Annotated[list[str], Field(min_length=1)]
ConfidenceName = Literal["max_prob", "kl_uniform", "likelihood"]
Gate = Literal["confidence", "reconstruction"]
Quantile = Annotated[float, Field(gt=0, lt=1)]
_GATE_QUANTILE = 0.95


class Cascade(Settings):
    start_times: StartTimes = Field([0.2, 0.4, 0.6])
    threshold: Threshold = 0.9
    confidence: ConfidenceName = "max_prob"
    members: Members = Field([ORIGINAL, SOURCES])
    fallback: Literal["last", "original"] = "last"
    """The prediction when no level is confident."""
    gate: Gate = "confidence"
    """Which images are transferred: those that the classifier is unsure of, or that the denoisers find atypical."""
    gate_quantile: Quantile = _GATE_QUANTILE
    """The share of source validation images that the reconstruction gate lets pass untouched."""

    @model_serializer(mode="wrap")
    def _without_the_default_gate(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Records of the paper's cascade hold the paper's settings alone."""
        values = serialise(self)
        is_default = (self.gate, self.gate_quantile) == ("confidence", _GATE_QUANTILE)
        return {key: value for key, value in values.items() if not (is_default and key.startswith("gate"))}

    def check_members(self, sources: Sequence[str]) -> None:
        for member in self.members:
            if member not in (ORIGINAL, SOURCES, *sources):
                raise unknown("ensemble member", member, (ORIGINAL, SOURCES, *sources))

    def source_indices(self, sources: Sequence[str]) -> list[int]:
        return [at for at, name in enumerate(sources) if SOURCES in self.members or name in self.members]

    def levels(self, sources: Sequence[str]) -> list[int]:
        """Those visited by a transferred image that never gets confident. At k = 1 only the last one matters."""
        levels = list(range(1, len(self.start_times) + 1)) if self.source_indices(sources) else []
        if self.threshold == 0:
            return [] if self.gate == "confidence" else levels[:1]
        return levels[-1:] if self.threshold == 1 else levels

    def gate_time(self, sources: Sequence[str]) -> float | None:
        """The noise at which images are reconstructed, if this setting asks for that."""
        return self.start_times[0] if self.gate == "reconstruction" and self.source_indices(sources) else None


class Choices(Settings):
    """Alternatives that replace the variant's fixed values. The selection rule picks a combination."""

    start_times: list[StartTimes] = Field(default_factory=list)
    threshold: list[Threshold] = Field(default_factory=list)
    confidence: list[ConfidenceName] = Field(default_factory=list)
    members: list[Members] = Field(default_factory=list)
    gate: list[Gate] = Field(default_factory=list)
    gate_quantile: list[Quantile] = Field(default_factory=list)
    every_subset: bool = False
    """Try every subset of the original and the source models as the members."""


class Variant(Cascade):
    denoiser: DenoiserSettings
    groups: Literal["per_domain", "pooled"] | list[Members] = "per_domain"
    models: dict[str, str] = Field(default_factory=dict)
    """Already fitted models by source name, used instead of fitting."""
    sampler: Sampler = Field(default_factory=Sampler)
    choose: Choices = Field(default_factory=Choices)
    exhaustive: bool = False
    """Transfer every image at every start time, so that any setting can be tried afterwards."""
    shards: int = Field(1, ge=1, le=1000)
    transfer_batch_size: int | None = Field(None, ge=1)
    align: bool = False
    """Classify each source model's transfers with a head that is refitted on its transfers of source images."""
    align_images: int = Field(1024, ge=2)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.models and self.denoiser.kind == "exact":
            raise ValueError("the exact denoiser has no fitted models to supply")
        gates = self.choose.gate or [self.gate]
        if "reconstruction" not in gates and (self.choose.gate_quantile or self.gate_quantile != _GATE_QUANTILE):
            raise ValueError("gate_quantile has no effect without gate = 'reconstruction'")
        if not self.align and self.align_images != Variant.model_fields["align_images"].default:
            raise ValueError("align_images has no effect without align = true")
        latest = max(times[-1] for times in self.choose.start_times or [self.start_times])
        if latest > getattr(self.denoiser, "max_time", 1):
            raise ValueError(f"start time {latest} is beyond the max_time that the denoiser is fitted to")
        if self.sampler.solver == "ddim" and getattr(self.denoiser, "schedule_steps", 1000) % self.sampler.steps:
            raise ValueError("the ddim grid's steps should divide the schedule's, as 250 divides 1,000")
        return self

    def transfer_times(self, sources: Sequence[str]) -> list[float]:
        """The start times at which a job may transfer an image."""
        settings = self.settings(sources)
        if self.exhaustive:
            return sorted({time for setting in settings for time in setting.start_times})
        return sorted({setting.start_times[level - 1] for setting in settings for level in setting.levels(sources)})

    def gate_times(self, sources: Sequence[str]) -> list[float]:
        """Those at which it reconstructs every image."""
        times = {time for setting in self.settings(sources) if (time := setting.gate_time(sources))}
        return self.transfer_times(sources) if times and self.exhaustive else sorted(times)

    def settings(self, sources: Sequence[str]) -> list[Cascade]:
        """Every combination to try with these source models."""
        choose = self.choose
        memberships = choose.members or [self.members]
        if choose.every_subset:
            if 2 ** (len(sources) + 1) > MAX_SETTINGS:
                raise UserError(f"every subset of {len(sources)} sources is over the limit of {MAX_SETTINGS} settings")
            names = [ORIGINAL, *sources]
            memberships = [list(some) for size in range(len(names)) for some in combinations(names, size + 1)]
        # A named source is absent where it is the test domain.
        present = [[name for name in members if name in (ORIGINAL, SOURCES, *sources)] for members in memberships]
        gates = [
            {"gate": gate, "gate_quantile": quantile}
            for gate in choose.gate or [self.gate]
            for quantile in ([_GATE_QUANTILE] if gate == "confidence" else choose.gate_quantile or [self.gate_quantile])
        ]
        axes: tuple[Sequence[Any], ...] = (
            choose.start_times or [self.start_times],
            choose.threshold or [self.threshold],
            choose.confidence or [self.confidence],
            [members for at, members in enumerate(present) if members and members not in present[:at]],
            gates,
        )
        if not axes[3]:
            raise UserError(f"none of DSI's members is among the sources {', '.join(sources)}")
        if math.prod(len(axis) for axis in axes) > MAX_SETTINGS:
            raise UserError(f"a DSI variant may choose among at most {MAX_SETTINGS} settings")
        keys = ("start_times", "threshold", "confidence", "members")
        return [
            Cascade.parse({**dict(zip(keys, values, strict=True)), **gate, "fallback": self.fallback})
            for *values, gate in product(*axes)
        ]
