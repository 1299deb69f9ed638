"""Jobs and the plan that holds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from oodbench import layout
from oodbench.errors import UserError
from oodbench.files import write_text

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
        if not (root / layout.PLAN).exists():
            raise UserError(f"no sweep has been launched in {root}")
        try:
            saved = from_json((root / layout.PLAN).read_bytes())
        except ValueError:
            raise UserError(f"{root / layout.PLAN} is damaged; launching again rewrites it") from None
        return cls([Job(**job) for job in saved["jobs"]], Runtime(**saved["runtime"]), saved["slurm"])
