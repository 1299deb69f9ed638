"""What this process may use of the machine, found without torch."""

import os
import re
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import psutil

_CORES_VARIABLE = "OODBENCH_CORES"


def available_cores() -> int:
    """This process's share: what a launcher gave it, else its affinity mask, which taskset narrows."""
    if _CORES_VARIABLE in os.environ:
        return int(os.environ[_CORES_VARIABLE])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def environment_for(cores: int) -> dict[str, str]:
    """Keeps a process that has not yet imported torch to that many threads."""
    return dict.fromkeys([_CORES_VARIABLE, "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(cores))


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        listed = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        # CUDA ignores everything from the first invalid entry on.
        return list(takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), listed))
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return [str(number) for number, _ in enumerate(re.findall(r"^GPU \d+", listing, re.MULTILINE))]


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def default_cache_dir() -> Path:
    return Path(os.environ.get("OODBENCH_CACHE_DIR") or Path.home() / ".cache" / "oodbench")
