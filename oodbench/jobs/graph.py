"""Jobs and the plan that holds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from oodbench.core import layout
from oodbench.core.files import write_text
from oodbench.results.last_launch import read_plan

STAGES = ("prepare", "diffusion", "train", "expansion", "select", "transfer", "dsi")
"""A job depends only on jobs of earlier stages."""


@dataclass(frozen=True)
class Job:
    stage: str
    id: str
    label: str
    spec: dict[str, Any]
    data: dict[str, Any]
    """Where the dataset is, and the fingerprint that it should have."""
    needs: list[str]
    """Other jobs' keys."""

    @property
    def key(self) -> str:
        """The job's folder, relative to the sweep's."""
        return layout.job_key(self.stage, self.id)

    def can_run_without(self, failed: int) -> bool:
        """Selection goes on with the runs that it has; every other job needs all of its inputs."""
        return failed == 0 or (self.stage == "select" and failed < len(self.needs))


@dataclass(frozen=True)
class Runtime:
    """What every job's process needs to know, and no result depends on."""

    plugins: list[str]
    snapshot_seconds: float


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    """In the order of the stages."""
    runtime: Runtime
    slurm: dict[str, Any]

    def save(self, root: Path) -> None:
        write_text(root / layout.PLAN, to_json(self).decode())

    @classmethod
    def load(cls, root: Path) -> "Plan":
        saved = read_plan(root)
        return cls([Job(**job) for job in saved["jobs"]], Runtime(**saved["runtime"]), saved["slurm"])
