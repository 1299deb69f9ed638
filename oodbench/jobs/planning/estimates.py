"""The dry run: a sweep's jobs and the disk that they need, found without the data."""

import math
from collections import Counter
from collections.abc import Sequence

from oodbench.datasets import Dataset, DatasetRef, open_dataset
from oodbench.datasets.cache import fits
from oodbench.jobs.graph import STAGES, Job
from oodbench.jobs.planning.sweep_plan import plan_sweep
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import PARAMETER_COUNTS

_SELECTABLE_CHECKPOINTS = 4
"""Typical: the last one, and three on the Pareto front."""
_WITH_AUGMENTED_COPY = 2.3
_STABLE_DIFFUSION_BYTES = 3_440_000_000
_LORA_BYTES_PER_RANK = 800_000
_UNET_BYTES = {"small": 4_000_000, "paper": 143_000_000}


def dry_run(sweep: Sweep) -> str:
    jobs = plan_sweep(sweep, read_data=False).jobs
    counts = Counter(job.stage for job in jobs)
    refs = {job.data["ref"]["name"]: job.data["ref"] for job in jobs}
    datasets = {name: open_dataset(DatasetRef.parse(ref)) for name, ref in refs.items()}
    disk = Counter[str]()
    transfers: dict[tuple[str, int], int] = {}
    for job in jobs:
        dataset, spec = datasets[job.data["ref"]["name"]], job.spec
        if job.stage == "transfer":
            # All algorithms share them. This counts a whole target once for each source model.
            size = _pixels(dataset, [spec["target"]], spec["variant"]["denoiser"].get("image_size"))
            transfers |= {(source, spec["target"]): size for _, source in spec["sources"]}
        else:
            disk[job.stage] += _bytes(job, dataset)
    disk["transfer"] = sum(transfers.values())
    lines = [f"{'stage':<10} {'jobs':>8}  disk, roughly"]
    lines += [f"{stage:<10} {counts[stage]:>8,}  {disk[stage] / 1e9:,.2f} GB" for stage in STAGES if counts[stage]]
    lines.append(f"{'total':<10} {len(jobs):>8,}  {disk.total() / 1e9:,.2f} GB")
    lines.append(f"The prepare stage fills the image cache; the rest goes to {sweep.folder}.")
    if unsized := [dataset.name for dataset in datasets.values() if not all(dataset.expected_sizes or [0])]:
        lines.append(f"The sizes do not count the images of {', '.join(unsized)}, which a dry run does not read.")
    return "\n".join(lines)


def _pixels(dataset: Dataset, envs: Sequence[int], side: int | None = None) -> int:
    images = sum(size for env, size in enumerate(dataset.expected_sizes) if env in envs)
    return images * (side or dataset.image_size) ** 2 * dataset.channels


def _bytes(job: Job, dataset: Dataset) -> int:
    spec = job.spec
    if job.stage == "prepare":
        view = _pixels(dataset, range(len(dataset.domain_names)))
        return round(view * (_WITH_AUGMENTED_COPY if spec["augmented"] else 1)) if fits(view, math.inf) else 0
    if job.stage == "train":
        recorded = 2 + spec["protocol"]["steps"] // spec["protocol"]["checkpoint_freq"]
        kept = {"none": 0, "selectable": min(recorded, _SELECTABLE_CHECKPOINTS), "all": recorded}[spec["keep"]]
        return 4 * kept * PARAMETER_COUNTS.get(spec["hparams"]["backbone"], PARAMETER_COUNTS["resnet50.tv_in1k"])
    if job.stage != "diffusion":
        return 0
    denoiser = spec["denoiser"]
    if denoiser["kind"] == "exact":
        return _pixels(dataset, spec["envs"], denoiser.get("image_size"))
    if denoiser["kind"] == "ddpm":
        return _UNET_BYTES["paper" if denoiser.get("pretrained") else denoiser.get("preset", "small")]
    return _LORA_BYTES_PER_RANK * denoiser["lora_rank"] if denoiser.get("lora_rank") else _STABLE_DIFFUSION_BYTES
