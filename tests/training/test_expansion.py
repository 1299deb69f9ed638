import pytest
import torch
from safetensors.torch import load_file

from oodbench.core import layout
from tests.helpers import run_here, tiny_sweep


@pytest.mark.parametrize("samples", ["validation", "training"])
def test_the_expansion_function_starts_from_the_variation_that_the_run_recorded(samples, images, tmp_path):
    run_here(tiny_sweep(images, tmp_path, test_envs=[0], steps=1, variation={"expansion": True, "samples": samples}))
    recorded = load_file(next(tmp_path.glob(f"*/{layout.FEATURES}")))["0"]
    expansion = load_file(next(tmp_path.glob(f"expansion/*/{layout.EXPANSION}")))
    torch.testing.assert_close(expansion["variation_available"], recorded[0], atol=1e-4, rtol=0)
    assert (expansion["variation_all"] >= expansion["variation_available"] - 0.005).all()
