import os
import signal

import pytest

from oodbench.compute import interruption
from oodbench.compute.machine import environment_for

# One thread each: the tests run in parallel, and results on a CPU depend on the count.
os.environ.update(environment_for(1))
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("OODBENCH_TEST_GPU", "")


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    os.environ["OODBENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Three domains of two classes. Tests that change images make their own."""
    from tests.helpers import write_images

    return write_images(tmp_path_factory.mktemp("data") / "toy", count=20)


@pytest.fixture(autouse=True)
def signals_restored():
    """Commands that a test calls in this process install handlers and may ask it to stop."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    interruption._requested.clear()
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def exact_kernels():
    """A GPU's fastest kernels add in a varying order, and round fp32 convolutions to TF32."""
    import torch

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
