"""Only `tune_process` changes what belongs to the whole process."""

import ctypes
import platform
from unittest import mock

import pytest
import torch

from oodbench.compute.hardware import choose_hardware, tune_process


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
