"""What jobs ask of SLURM. None of it affects a job's identity."""

import re
from typing import Any, Self

from pydantic import Field, model_validator

from oodbench.core.settings import Settings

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
    partition: str | None = Field(None, description="default: the site's")
    account: str | None = Field(None, description="default: the site's")
    gpus: int | None = Field(None, ge=0, le=1, description="default: one where a stage can use it and there are any")
    cpus: int = Field(4, ge=1, description="of each job")
    memory: str | None = Field(None, pattern=r"^\d+[KMGT]$", description="of each job, such as 32G")
    time: int = Field(240, ge=1, description="minutes; a job that needs longer saves its state and is requeued")
    pack: int = Field(1, ge=1, description="jobs that run one after another in one allocation")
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
    stages: dict[str, Resources] = Field(default_factory=dict)
    """A sweep file writes them as `[slurm.train]`."""

    @classmethod
    def _gather(cls, values: dict[str, Any]) -> dict[str, Any]:
        tables = {key: own for key, own in values.items() if key not in cls.model_fields and isinstance(own, dict)}
        rest = {key: own for key, own in values.items() if key not in tables}
        return {**rest, "stages": {**values.get("stages", {}), **tables}} if tables else values

    def for_stage(self, name: str, uses_gpu: bool, is_light: bool) -> Resources:
        own = self.stages.get(name, Resources())
        shared = self.model_dump(include=set(Resources.model_fields), exclude_unset=True)
        if not uses_gpu:
            shared["gpus"] = 0
        if is_light:
            shared |= {"cpus": 1, "pack": 50}
        return Resources(**{**shared, **own.model_dump(exclude_unset=True), "options": self.options | own.options})
