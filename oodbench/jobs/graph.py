"""Jobs and the plan that holds them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.core.files import write_text

Labels = dict[str, dict[str, Any]]
"""The files that say which rows a job belongs to, by name."""


@dataclass(frozen=True)
class Job:
    stage: str
    id: str
    label: str
    spec: dict[str, Any]
    """Its stage's `Spec`, as JSON."""
    data: dict[str, Any]
    """Where the dataset is, and the fingerprint that it should have."""
    needs: list[str]
    """Other jobs' keys."""
    rows: Labels = field(default_factory=dict)
    request: str = ""
    """What is asked of it beyond its id, such as the checkpoints to keep."""
    needs_all: bool = True
    """Otherwise it goes on with the inputs that did not fail."""

    @property
    def key(self) -> str:
        """The job's folder, relative to the sweep's."""
        return layout.job_key(self.stage, self.id)

    def can_run_without(self, failed: int) -> bool:
        return failed == 0 or (not self.needs_all and failed < len(self.needs))


@dataclass(frozen=True)
class Runtime:
    """What every job's process needs to know, and no result depends on."""

    plugins: list[str]
    snapshot_seconds: float
    tracking: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    """Each comes after those that it needs."""
    runtime: Runtime
    slurm: dict[str, Any]
    adopted: dict[str, Labels] = field(default_factory=dict)
    """By key: finished jobs of format 1 that belong in this plan's rows too. It is not saved."""

    def save(self, root: Path) -> None:
        rows = {name: row for job in self.jobs for name, row in job.rows.items()}
        jobs = [{**vars(job), "rows": list(job.rows)} for job in self.jobs]
        values = {"jobs": jobs, "rows": rows, "runtime": self.runtime, "slurm": self.slurm}
        write_text(root / layout.PLAN, to_json({"format_version": layout.FORMAT_VERSION, **values}).decode())

    @classmethod
    def load(cls, root: Path) -> Plan:
        if not (root / layout.PLAN).exists():
            raise UserError(f"no sweep has been launched in {root}")
        try:
            saved = from_json((root / layout.PLAN).read_bytes())
        except ValueError:
            raise UserError(f"{root / layout.PLAN} is damaged; launching again rewrites it") from None
        for job in saved["jobs"]:
            job["rows"] = {name: saved["rows"][name] for name in job.get("rows", ())}
        return cls([Job(**job) for job in saved["jobs"]], Runtime(**saved["runtime"]), saved["slurm"])
