import json

import pytest
import torch

from oodbench.compute.hardware import Hardware
from oodbench.core.errors import UserError
from oodbench.diffusion.ddpm import load_ddpm, new_ddpm
from oodbench.diffusion.settings import DDPMSettings
from oodbench.diffusion.weights import denoiser_checksum
from tests.hub_cache import cached_repository

CPU = Hardware(torch.device("cpu"), bf16=False)
READ = [
    *(f"{part}/{name}" for part in ("unet", "vae") for name in ("config.json", "diffusion_pytorch_model.safetensors")),
    *("text_encoder/config.json", "text_encoder/model.safetensors", "scheduler/scheduler_config.json"),
    *(f"tokenizer/{name}" for name in ("merges.txt", "vocab.json", "tokenizer_config.json")),
]
UNREAD = [
    *(f"unet/diffusion_pytorch_model.{end}" for end in ("bin", "non_ema.safetensors", "fp16.safetensors")),
    *("v1.ckpt", "v1.safetensors", "safety_checker/model.safetensors", "safety_checker/config.json"),
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    return cached_repository(monkeypatch, tmp_path, "lab/model")


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"_class_name": "UNet2DConditionModel", "value": value}))


def test_a_cached_denoiser_is_checksummed_and_loaded_offline(snapshot):
    checksums = set()
    for seed in (0, 1):
        torch.manual_seed(seed)
        denoiser = new_ddpm(DDPMSettings(kind="ddpm", widths=[8]), 3, 8, CPU)
        denoiser.save(snapshot)
        checksums |= {denoiser_checksum("lab/model"), denoiser_checksum(str(snapshot))}
        assert torch.equal(load_ddpm("lab/model", CPU).unet.conv_in.weight, denoiser.unet.conv_in.weight)
    assert len(checksums) == 4


@pytest.mark.parametrize("name", READ + UNREAD)
def test_of_a_repository_exactly_what_is_read_counts_and_is_needed(snapshot, name):
    for file in READ + UNREAD:
        write(snapshot / file, 1)
    before = denoiser_checksum("lab/model")
    write(snapshot / name, 2)
    assert (denoiser_checksum("lab/model") != before) == (name in READ)
    if name in READ:
        (snapshot / name).unlink()
        (snapshot / "unet/diffusion_pytorch_model.fp16.safetensors").unlink()
        with pytest.raises(UserError, match="only part of it is cached"):
            denoiser_checksum("lab/model")


@pytest.mark.parametrize(("model", "message"), [("lab/other", "cannot get"), ("./gone", "neither a folder")])
def test_a_model_that_cannot_be_had_is_named(snapshot, model, message):
    with pytest.raises(UserError, match=message):
        denoiser_checksum(model)
