"""The names of what a sweep stores. docs/records.md describes the contents."""

from pathlib import Path

FORMAT_VERSION = 2

RESULTS = "results.jsonl"
FEATURES = "features.safetensors"
SELECTION = "selection.json"
PRUNING = "pruning.json"
DSI_RESULTS = "dsi.json"
POSTHOC_RESULTS = "posthoc.json"
SAMPLES = "samples.safetensors"
MODEL = "model"
LOSSES = "losses.json"
EXPANSION = "expansion.safetensors"

JOB = "job.json"
SNAPSHOT = "snapshot.safetensors"
LOG = "log.txt"
LOCK = "lock"
DONE = "done"
FAILED = "failed"
DIVERGED = "diverged"
PRUNED = "pruned"

SWEEP = Path("sweep")
PLAN = SWEEP / "plan.json"
LAUNCHES = SWEEP / "launches.json"
HALVING = "halving"
TRANSFER_CACHE = "transfer_cache"


def job_key(stage: str, job_id: str) -> str:
    """A job's folder within the sweep's. Training runs sit at the top, where DomainBed's scripts look."""
    return job_id if stage == "train" else f"{stage}/{job_id}"


def checkpoint(run_folder: Path, step: int) -> Path:
    return run_folder / f"step{step}.safetensors"
