"""What a stage is: a kind of job, with its spec, its inputs, its work, and the resources and disk that it needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.core.settings import Settings
from oodbench.datasets import Dataset, DatasetRef, open_dataset
from oodbench.datasets.trial import TrialData
from oodbench.jobs.graph import Job, Runtime
from oodbench.jobs.planning.trial_plan import TrialPlan

if TYPE_CHECKING:
    from oodbench.compute.snapshots import Snapshots


@dataclass
class Work:
    """A running job's surroundings."""

    job: Job
    root: Path
    folder: Path
    runtime: Runtime

    @cached_property
    def data(self) -> TrialData:
        stated = self.job.data
        dataset = open_dataset(DatasetRef.parse(stated["ref"]))
        contents = dataset.load(stated["trial_seed"])
        refuse_changed(f"the data of {dataset.name}", contents.fingerprint, stated["fingerprint"])
        return TrialData(dataset, contents, stated["trial_seed"], stated["holdout_fraction"])

    def snapshots(self) -> Snapshots:
        from oodbench.compute.snapshots import Snapshots

        return Snapshots(self.folder, self.runtime.snapshot_seconds)


class Stage[SpecT: Settings]:
    name: ClassVar[str]
    Spec: type[SpecT]
    revision: ClassVar[int] = 1
    """Raise it when the stage's results change, so that finished jobs are redone. A test of stored outputs checks."""
    records: ClassVar[Sequence[str]] = ()
    """The files without which its job is not done."""
    uses_gpu: ClassVar[bool] = True
    is_light: ClassVar[bool] = False
    """It takes seconds on one core, so SLURM gets many at a time."""
    fills_a_cache: ClassVar[bool] = False
    """Doing it again changes nothing, so it outdates no later job."""

    def plan(self, trial: TrialPlan) -> Iterable[Job]:
        """The jobs that the sweep wants for their own sake, and whatever these need. Shared ones may repeat."""
        return ()

    def run(self, spec: SpecT, work: Work) -> None:
        raise NotImplementedError

    def serves(self, spec: SpecT, folder: Path) -> bool:
        """Whether a job that finished under another `request` has all that this one asks for."""
        return True

    def disk_bytes(self, specs: Sequence[SpecT], dataset: Dataset) -> int:
        """Roughly, for all of these jobs on one dataset together."""
        return 0

    def job_id(self, *determinants: Any) -> str:
        return digest(self.name, *determinants, *[self.revision] * (self.revision > 1))

    def make_job(
        self, job_id: str, label: str, spec: SpecT, data: dict[str, Any], needs: list[str], **more: Any
    ) -> Job:
        return Job(self.name, job_id, label, spec.model_dump(exclude_unset=True), data, needs, **more)


def refuse_changed(what: str, now: str | None, planned: str | None) -> None:
    """A queued job must not store what changed meanwhile under the id of what was planned."""
    if now != planned:
        raise UserError(f"{what} changed after the sweep was launched; launch it again")


def pixel_bytes(dataset: Dataset, envs: Iterable[int], side: int | None = None) -> int:
    sizes = dict(enumerate(dataset.expected_sizes))
    return sum(sizes.get(env, 0) for env in envs) * (side or dataset.image_size) ** 2 * dataset.channels
