"""Choosing the device and the precision, and setting the process up for speed."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from oodbench.compute import machine
from oodbench.core.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    @property
    def compiles(self) -> bool:
        """Compiling takes up to a minute and a C compiler, so it is done only on request."""
        return self.device.type == "cuda" and os.environ.get("OODBENCH_COMPILE") == "1"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        elif self.device.type == "mps":
            torch.mps.synchronize()


def choose_hardware(precision: str = "auto") -> Hardware:
    """The first visible GPU, else the CPU. `auto` means bf16 only where it is native.

    A process that was given a GPU never falls back to the CPU, where a run would take days.
    """
    if torch.cuda.is_available():
        torch.cuda.init()
        device, native = torch.device("cuda"), torch.cuda.is_bf16_supported(including_emulation=False)
    elif machine.may_use_apple_gpu() and torch.backends.mps.is_available():
        device, native = torch.device("mps"), False
    elif machine.was_given_a_gpu():
        built = torch.backends.cuda.is_built()
        cause = "its driver is missing or too old, or the GPU is not there" if built else "it is built without CUDA"
        raise UserError(
            f"a GPU was given on {platform.node()}, but torch {torch.__version__} cannot use it: {cause}. To run on "
            'the CPU, set CUDA_VISIBLE_DEVICES="", or gpus = 0 under [slurm]'
        )
    else:
        device, native = torch.device("cpu"), torch.cpu._is_avx512_bf16_supported()
    return Hardware(device, bf16=native if precision == "auto" else precision == "bf16")


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64


def tune_process() -> None:
    """Make a GPU's convolutions repeatable, or a CPU's steps faster. Calling it again is harmless.

    The settings hold for the whole process, so call it only in oodbench's own: workers and commands.
    """
    if torch.cuda.is_available():
        torch.backends.cudnn.deterministic = True
    else:
        _keep_freed_memory()


def _keep_freed_memory() -> None:
    """By default glibc hands large blocks back to the kernel, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
