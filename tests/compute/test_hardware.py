"""Which device is chosen, and that only `tune_process` changes what belongs to the whole process."""

import ctypes
import platform
from unittest import mock

import pytest
import torch

from oodbench.compute.hardware import choose_hardware, tune_process, widest_float
from oodbench.compute.machine import GPU_GIVEN
from oodbench.core.errors import UserError


@pytest.mark.parametrize("has_gpu", [False, True])
def test_choosing_hardware_leaves_the_process_alone_and_tuning_sets_it_up(monkeypatch, has_gpu):
    libc = mock.Mock()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)

    choose_hardware()
    assert (torch.backends.cudnn.deterministic, libc.mallopt.called) == (False, False)
    tune_process()
    tune_process()
    assert (torch.backends.cudnn.deterministic, libc.mallopt.called) == (has_gpu, not has_gpu)


@pytest.mark.parametrize(
    ("visible", "on_slurm", "fails"),
    [
        ("0", None, True),
        ("GPU-ab", None, True),
        ("", None, False),
        ("-1", None, False),
        ("", "1", True),
        ("0", "0", False),
    ],
)
def test_a_gpu_that_was_given_is_never_replaced_by_the_cpu(visible, on_slurm, fails, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if on_slurm:
        monkeypatch.setenv(GPU_GIVEN, on_slurm)
    if fails:
        with pytest.raises(UserError, match="a GPU was given"):
            choose_hardware()
    else:
        assert choose_hardware().device.type == "cpu"


def test_a_mac_uses_its_gpu_in_fp32_unless_gpus_are_hidden(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_hardware().device.type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    hardware = choose_hardware()
    assert (hardware.device.type, hardware.precision, hardware.compiles) == ("mps", "fp32", False)
    assert widest_float(hardware.device) == torch.float32
