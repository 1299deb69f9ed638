"""Fitting on patches, and the disk that the dry run expects of DSI's stages."""

import numpy as np
import pytest
import torch

from oodbench.compute.hardware import Hardware
from oodbench.core import layout
from oodbench.core.errors import UserError
from oodbench.diffusion.ddpm import DDPM, new_ddpm
from oodbench.diffusion.fitting import _random_patches
from oodbench.diffusion.settings import FitSpec
from oodbench.jobs.planner import plan_sweep
from oodbench.jobs.stages import STAGES
from tests.helpers import TINY_DDPM, dataset, run_here, tiny_sweep


def test_patches_are_unscaled_and_from_everywhere():
    image = torch.arange(36).view(1, 1, 6, 6)
    torch.manual_seed(0)
    patches = _random_patches(lambda numbers: image[numbers], 4)(np.zeros(200, int))
    windows = torch.nn.functional.unfold(image.float(), 4)[0].T.long()
    assert torch.equal(patches.flatten(1).unique(dim=0), windows)


def test_a_model_fitted_on_crops_transfers_whole_images_into_the_expected_disk(images, tmp_path, monkeypatch):
    sides, predict = set(), DDPM.predict
    monkeypatch.setattr(
        DDPM, "predict", lambda self, x, t: sides.add((self.unet.training, x.shape[-1])) or predict(self, x, t)
    )
    variant = {"denoiser": TINY_DDPM | {"crop": 8}, "sampler": {"steps": 1}, "threshold": 1.0, "align": True}
    variant["choose"] = {"start_times": [[0.1], [0.2]]}
    options = {"image_size": 32}
    plan = run_here(tiny_sweep(images, tmp_path, test_envs=["c"], dataset_options=options, dsi={"own": variant}))
    assert sides == {(True, 8), (False, 32)}

    toy = dataset(images, **options)
    toy.expected_sizes = [len(domain) for domain in toy.load(0).domains]
    stage = STAGES["transfer"]
    estimate = stage.disk_bytes([stage.Spec.parse(job.spec) for job in plan.jobs if job.stage == "transfer"], toy)
    files = [*(tmp_path / "transfer").rglob("*.*"), *(tmp_path / layout.TRANSFER_CACHE).rglob("*.*")]
    assert 1 / 1.5 < estimate / sum(path.stat().st_size for path in files) < 1.5


@pytest.mark.parametrize("shape", [{}, {"preset": "paper"}, {"widths": [16, 32, 64, 64], "layers_per_block": 2}])
def test_a_ddpm_s_disk_is_that_of_its_weights(images, shape):
    spec = FitSpec.parse({"denoiser": {"kind": "ddpm", **shape}, "envs": [0], "seed": 0, "precision": "fp32"})
    with torch.device("meta"):
        unet = new_ddpm(spec.denoiser, 3, 32, Hardware(torch.device("meta"), bf16=False)).unet
    assert 0.75 < STAGES["diffusion"].disk_bytes([spec], dataset(images)) / (4 * unet.num_parameters()) < 1.1


@pytest.mark.parametrize(("crop", "message"), [(32, "larger than the images"), (7, "cannot halve a crop")])
def test_an_impossible_crop_is_refused_at_planning(images, tmp_path, crop, message):
    with pytest.raises(UserError, match=message):
        plan_sweep(tiny_sweep(images, tmp_path, dsi={"own": {"denoiser": TINY_DDPM | {"crop": crop}}}))
