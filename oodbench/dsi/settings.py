"""One setting of the cascade, and a sweep's DSI variant: a denoiser and the settings to choose among."""

from collections.abc import Sequence
from itertools import combinations, pairwise, product
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from oodbench.core.errors import UserError, unknown
from oodbench.core.settings import Settings
from oodbench.diffusion.settings import DenoiserSettings, Sampler

ORIGINAL, SOURCES = "original", "sources"
MAX_SETTINGS = 2000


def _rising(times: list[float]) -> list[float]:
    if any(earlier >= later for earlier, later in pairwise(times)):
        raise ValueError("start times should rise")
    return times


StartTimes = Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=1), AfterValidator(_rising)]
Threshold = Annotated[float, Field(ge=0, le=1)]
Members = Annotated[list[str], Field(min_length=1)]
ConfidenceName = Literal["max_prob", "kl_uniform", "likelihood"]


class Cascade(Settings):
    start_times: StartTimes = Field([0.2, 0.4, 0.6])
    threshold: Threshold = 0.9
    confidence: ConfidenceName = "max_prob"
    members: Members = Field([ORIGINAL, SOURCES])
    fallback: Literal["last", "original"] = "last"
    """The prediction when no level is confident."""

    def check_members(self, sources: Sequence[str]) -> None:
        for member in self.members:
            if member not in (ORIGINAL, SOURCES, *sources):
                raise unknown("ensemble member", member, (ORIGINAL, SOURCES, *sources))

    def source_indices(self, sources: Sequence[str]) -> list[int]:
        return [at for at, name in enumerate(sources) if SOURCES in self.members or name in self.members]


class Choices(Settings):
    """Alternatives that replace the variant's fixed values. The selection rule picks a combination."""

    start_times: list[StartTimes] = Field(default_factory=list)
    threshold: list[Threshold] = Field(default_factory=list)
    confidence: list[ConfidenceName] = Field(default_factory=list)
    members: list[Members] = Field(default_factory=list)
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.models and self.denoiser.kind == "exact":
            raise ValueError("the exact denoiser has no fitted models to supply")
        latest = max(times[-1] for times in self.choose.start_times or [self.start_times])
        if latest > getattr(self.denoiser, "max_time", 1):
            raise ValueError(f"start time {latest} is beyond the max_time that the denoiser is fitted to")
        if self.sampler.solver == "ddim" and getattr(self.denoiser, "schedule_steps", 1000) % self.sampler.steps:
            raise ValueError("the ddim grid's steps should divide the schedule's, as 250 divides 1,000")
        return self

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
        axes = (
            choose.start_times or [self.start_times],
            choose.threshold or [self.threshold],
            choose.confidence or [self.confidence],
            [members for at, members in enumerate(present) if members and members not in present[:at]],
        )
        if not axes[3]:
            raise UserError(f"none of DSI's members is among the sources {', '.join(sources)}")
        if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(axes[3]) > MAX_SETTINGS:
            raise UserError(f"a DSI variant may choose among at most {MAX_SETTINGS} settings")
        return [
            Cascade(start_times=times, threshold=k, confidence=confidence, members=members, fallback=self.fallback)
            for times, k, confidence, members in product(*axes)
        ]
