"""What this process may use of the machine, found without torch."""

import math
import os
import platform
import re
import shutil
import subprocess
from itertools import takewhile
from pathlib import Path

import psutil

from oodbench.compute import cgroups

_CORES_VARIABLE = "OODBENCH_CORES"
GPU_GIVEN = "OODBENCH_GPU_GIVEN"
"""Set to 1 or 0 in a SLURM job, where CUDA_VISIBLE_DEVICES may be missing or the login shell's."""


def available_cores() -> int:
    """This process's share: what a launcher gave it, else what its affinity mask and cgroup allow."""
    if _CORES_VARIABLE in os.environ:
        return int(os.environ[_CORES_VARIABLE])
    return math.ceil(min(os.process_cpu_count() or 1, cgroups.core_limit()))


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


def was_given_a_gpu() -> bool:
    if GPU_GIVEN in os.environ:
        return os.environ[GPU_GIVEN] == "1"
    return "CUDA_VISIBLE_DEVICES" in os.environ and bool(visible_gpus())


def may_use_apple_gpu() -> bool:
    """An empty CUDA_VISIBLE_DEVICES asks for the CPU, on a Mac too."""
    hidden = "CUDA_VISIBLE_DEVICES" in os.environ and not visible_gpus()
    return (platform.system(), platform.machine()) == ("Darwin", "arm64") and not hidden


def memory_bytes() -> int:
    """The machine's, or less in a container or a SLURM job."""
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def default_cache_dir() -> Path:
    return Path(os.environ.get("OODBENCH_CACHE_DIR") or Path.home() / ".cache" / "oodbench")
