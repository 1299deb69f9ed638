import json
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from oodbench.core.errors import UserError
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.networks import PROTOCOL_BACKBONES, SMALL_CNNS
from oodbench.networks.featurizer import Featurizer
from oodbench.networks.weights import backbone_files, initial_weights
from tests.hub_cache import cached_repository

NAME = "test_resnet.r160_in1k"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    return cached_repository(monkeypatch, tmp_path / "hub", f"timm/{NAME}")


def save(path, seed):
    torch.manual_seed(seed)
    network = timm.create_model(NAME)
    config = {key: network.pretrained_cfg[key] for key in ("mean", "std", "num_classes", "first_conv", "classifier")}
    path.with_name("config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": config}))
    (save_file if path.suffix == ".safetensors" else torch.save)(network.state_dict(), str(path))
    return network.conv1[0].weight


def stem(backbone, pretrained=True):
    hparams = {name: hparam.default for name, hparam in PHOTO_HPARAMS.items()}
    hparams |= {"backbone": backbone, "pretrained": pretrained, "freeze_bn": False}
    return Featurizer(hparams, 3, 32, False).backbone.conv1[0].weight


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("backbone", [NAME, "test_resnet", f"hf-hub:timm/{NAME}", "local-dir:{}"])
def test_the_checksum_follows_the_file_that_is_loaded(snapshot, tmp_path, backbone, file):
    backbone, checksums = backbone.format(snapshot), []
    for seed in (1, 2, 1):
        saved = save(snapshot / file, seed)
        checksums.append(initial_weights(backbone, True, tmp_path))
        assert torch.equal(stem(backbone), saved)
    assert checksums[0] == checksums[2] != checksums[1]


def test_of_several_files_in_a_folder_timms_choice_is_taken(tmp_path):
    for seed, name in enumerate(["z.bin", "y.pth.tar", "x.pth", "w.safetensors", "model.pth", "model.safetensors"]):
        save(tmp_path / name, seed)
        theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
        assert torch.equal(stem(f"local-dir:{tmp_path}"), theirs.conv1[0].weight)


@pytest.mark.parametrize("backbone", [f"hf-hub:timm/{NAME}", "local-dir:{}"])
def test_without_pretraining_only_the_config_is_needed(snapshot, tmp_path, backbone):
    backbone, shape = backbone.format(snapshot), save(snapshot / "model.safetensors", 0).shape
    before = initial_weights(backbone, False, tmp_path)
    (snapshot / "model.safetensors").unlink()
    assert initial_weights(backbone, False, tmp_path) == before
    assert stem(backbone, pretrained=False).shape == shape
    with pytest.raises(UserError, match="weights"):
        initial_weights(backbone, True, tmp_path)
    (snapshot / "config.json").write_text("{}")
    assert initial_weights(backbone, False, tmp_path) != before


def test_networks_that_load_nothing_have_no_checksum(snapshot, tmp_path):
    assert initial_weights("cnn7", True, tmp_path) is initial_weights(NAME, False, tmp_path) is None
    with pytest.raises(UserError, match=f"cannot get the weights.*{NAME}"):
        initial_weights(NAME, True, tmp_path)


def test_a_relaunch_needs_no_timm_and_the_cache_need_not_be_writable(snapshot, tmp_path, monkeypatch):
    save(snapshot / "model.safetensors", 0)
    (tmp_path / "file").touch()
    assert initial_weights(NAME, True, tmp_path / "file") == initial_weights(NAME, True, tmp_path)
    monkeypatch.delitem(sys.modules, "timm")
    assert backbone_files(NAME, True, tmp_path).weights == snapshot / "model.safetensors"
    assert "timm" not in sys.modules


def test_the_protocols_backbones_are_where_timm_says():
    for name in PROTOCOL_BACKBONES.keys() - SMALL_CNNS:
        config = timm.models.get_pretrained_cfg(name)
        assert (config.hf_hub_id, config.hf_hub_filename) == (f"timm/{name}", None)
