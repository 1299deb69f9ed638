"""The dry run: a sweep's jobs and the disk that they need, found without the data."""

from collections import Counter

from oodbench.datasets import DatasetRef, open_dataset
from oodbench.jobs.graph import STAGES, Job
from oodbench.jobs.planning import plan_sweep
from oodbench.jobs.sweep_file import Sweep
from oodbench.networks import PARAMETER_COUNTS

_SELECTABLE_CHECKPOINTS = 4
"""Typical: the last one, and three on the Pareto front."""
_STABLE_DIFFUSION_BYTES = 3_440_000_000
_LORA_BYTES_PER_RANK = 800_000
_UNET_BYTES = {"small": 4_000_000, "paper": 143_000_000}


def dry_run(sweep: Sweep) -> str:
    jobs = plan_sweep(sweep, read_data=False).jobs
    counts = Counter(job.stage for job in jobs)
    disk = Counter[str]()
    transfers: dict[tuple[str, int, str], float] = {}
    for job in jobs:
        if job.stage == "transfer":
            # Every algorithm shares the same transferred images.
            transfers |= {
                (source, job.spec["target"], str(job.spec["variant"])): _transfer_bytes(job)
                for _, source in job.spec["sources"]
            }
        else:
            disk[job.stage] += round(_bytes(job))
    disk["transfer"] = round(sum(transfers.values()))
    lines = [f"{'stage':<10} {'jobs':>8}  disk, roughly"]
    lines += [f"{stage:<10} {counts[stage]:>8,}  {disk[stage] / 1e9:,.2f} GB" for stage in STAGES if counts[stage]]
    lines.append(f"{'total':<10} {len(jobs):>8,}  {disk.total() / 1e9:,.2f} GB")
    lines.append(
        f"Prepare fills the image cache, unless the data is large enough to stream; the rest goes to {sweep.folder}."
    )
    return "\n".join(lines)


def _domain_bytes(job: Job, side: int | None) -> tuple[float, int]:
    """The pixels of an average domain, and the number of domains. Zero where only the data could tell."""
    dataset = open_dataset(DatasetRef.parse(job.data["ref"]))
    n_domains = len(dataset.domain_names)
    return dataset.expected_images / n_domains * (side or dataset.image_size) ** 2 * dataset.channels, n_domains


def _bytes(job: Job) -> float:
    spec = job.spec
    if job.stage == "prepare":
        per_domain, n_domains = _domain_bytes(job, None)
        return per_domain * n_domains * (2.3 if spec["augmented"] else 1)
    if job.stage == "train":
        recorded = 2 + spec["protocol"]["steps"] // spec["protocol"]["checkpoint_freq"]
        kept = {"none": 0, "selectable": min(recorded, _SELECTABLE_CHECKPOINTS), "all": recorded}[spec["keep"]]
        return 4 * kept * PARAMETER_COUNTS.get(spec["hparams"]["backbone"], PARAMETER_COUNTS["resnet50.tv_in1k"])
    if job.stage != "diffusion":
        return 0
    denoiser = spec["denoiser"]
    if denoiser["kind"] == "exact":
        return len(spec["envs"]) * _domain_bytes(job, denoiser.get("image_size"))[0]
    if denoiser["kind"] == "ddpm":
        return _UNET_BYTES["paper" if denoiser.get("pretrained") else denoiser.get("preset", "small")]
    return _LORA_BYTES_PER_RANK * denoiser.get("lora_rank", 0) or _STABLE_DIFFUSION_BYTES


def _transfer_bytes(job: Job) -> float:
    """One source model's transfers of a whole target at one start time."""
    return _domain_bytes(job, job.spec["variant"]["denoiser"].get("image_size"))[0]
