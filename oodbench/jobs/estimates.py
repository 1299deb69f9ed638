"""The dry run: a sweep's jobs and the disk that they need, found without the data."""

from collections import Counter, defaultdict

from oodbench.core.memory import collector_paused
from oodbench.datasets import DatasetRef, open_dataset
from oodbench.jobs.graph import Job
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.stages import STAGES
from oodbench.jobs.sweep_file import Sweep


@collector_paused()
def dry_run(sweep: Sweep) -> str:
    jobs = plan_sweep(sweep, read_data=False).jobs
    refs = {job.data["ref"]["name"]: job.data["ref"] for job in jobs}
    datasets = {name: open_dataset(DatasetRef.parse(ref)) for name, ref in refs.items()}
    alike: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in jobs:
        alike[job.stage, job.data["ref"]["name"]].append(job)
    counts, disk = Counter(job.stage for job in jobs), Counter[str]()
    for (name, dataset), own in alike.items():
        stage = STAGES[name]
        disk[name] += stage.disk_bytes([stage.Spec.model_validate(job.spec) for job in own], datasets[dataset])
    lines = [f"{'stage':<10} {'jobs':>8}  disk, roughly"]
    lines += [f"{stage:<10} {count:>8,}  {disk[stage] / 1e9:,.2f} GB" for stage, count in counts.items()]
    lines.append(f"{'total':<10} {len(jobs):>8,}  {disk.total() / 1e9:,.2f} GB")
    lines.append(f"The prepare and features stages fill the cache folder; the rest goes to {sweep.folder}.")
    if unsized := [dataset.name for dataset in datasets.values() if not all(dataset.expected_sizes or [0])]:
        lines.append(f"The sizes do not count the images of {', '.join(unsized)}, which a dry run does not read.")
    return "\n".join(lines)
