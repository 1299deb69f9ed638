"""What jobs ask of SLURM. None of it affects a job's identity."""

import re
from typing import Self

from pydantic import Field, model_validator

from oodbench.core.settings import Settings

GPU_STAGES = ("train", "diffusion", "transfer", "expansion")
_MANAGED_OPTIONS = {
    "array",
    "dependency",
    "hold",
    "job-name",
    "no-requeue",
    "output",
    "error",
    "requeue",
    "signal",
    "wrap",
}


class Resources(Settings):
    partition: str | None = None
    account: str | None = None
    gpus: int | None = Field(None, ge=0, le=1)
    """By default one, for the stages that can use it, if the cluster has any."""
    cpus: int = Field(4, ge=1)
    memory: str | None = Field(None, pattern=r"^\d+[KMGT]$")
    time: int = Field(240, ge=1)
    """Minutes. A job that needs longer saves its state and is requeued."""
    pack: int = Field(1, ge=1)
    """Jobs run one after another in one allocation."""
    options: dict[str, str | int | bool] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _safe_for_sbatch(self) -> Self:
        for name in self.options:
            if name.replace("_", "-") in _MANAGED_OPTIONS:
                raise ValueError(f"oodbench sets the sbatch option {name} itself")
            if not re.fullmatch(r"[a-z][a-z_-]*", name):
                raise ValueError(f"{name!r} is not the long name of an sbatch option, without its dashes")
        if any(not str(value).isprintable() for value in [self.partition, self.account, *self.options.values()]):
            raise ValueError("a value for sbatch should be one line")
        return self


class SlurmSettings(Resources):
    max_submitted: int = Field(1000, ge=2)
    """The most jobs of this sweep in the queue at once."""
    max_running: int = Field(256, ge=1)
    """Of one array."""
    max_timeouts: int = Field(20, ge=0)
    prepare: Resources = Field(default_factory=Resources)
    diffusion: Resources = Field(default_factory=Resources)
    train: Resources = Field(default_factory=Resources)
    expansion: Resources = Field(default_factory=Resources)
    select: Resources = Field(default_factory=Resources)
    transfer: Resources = Field(default_factory=Resources)
    dsi: Resources = Field(default_factory=Resources)

    def for_stage(self, stage: str) -> Resources:
        own: Resources = getattr(self, stage)
        shared = self.model_dump(include=set(Resources.model_fields), exclude_unset=True)
        if stage not in GPU_STAGES:
            shared["gpus"] = 0
        if stage in ("select", "dsi"):
            shared |= {"cpus": 1, "pack": 50}
        return Resources(**{**shared, **own.model_dump(exclude_unset=True), "options": self.options | own.options})
