"""The files that a backbone starts from. Planning checksums them without torch, and the featurizer loads the same."""

import importlib.metadata
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from oodbench.core.errors import UserError
from oodbench.core.files import read_json, write_json
from oodbench.core.hashing import digest, files_checksum
from oodbench.core.hub import fetching, hub_file
from oodbench.networks import PARAMETER_COUNTS, SMALL_CNNS, check_backbone

_CONFIG = "config.json"
_HUB_WEIGHTS = "pytorch_model.bin"
_SAFE_TWINS = {_HUB_WEIGHTS: "model.safetensors", "open_clip_pytorch_model.bin": "open_clip_model.safetensors"}
_FOLDER_WEIGHTS = (
    *("model.safetensors", _HUB_WEIGHTS, "pytorch_model.pth", "model.pth", "open_clip_model.safetensors"),
    *(f"open_clip_pytorch_model.{suffix}" for suffix in ("safetensors", "bin", "pth")),
    *("*.safetensors", "*.pth", "*.pth.tar", "*.bin"),
)
"""In timm's order of preference."""
_LOCATION_KEYS = ("file", "hf_hub_id", "hf_hub_filename", "url", "custom_load")


@dataclass(frozen=True)
class BackboneFiles:
    config: Path | None = None
    """Only where timm's registry does not describe the network."""
    weights: Path | None = None
    custom_load: bool = False
    """The weights are in a format that only the network's own class reads."""


def initial_weights(backbone: str, pretrained: bool, cache_dir: Path) -> str | None:
    """A checksum of the files that the backbone starts from, fetched if need be. None if it reads none."""
    check_backbone(backbone, pretrained, cache_dir)
    files = backbone_files(backbone, pretrained, cache_dir)
    named = {path.name: path for path in (files.config, files.weights) if path}
    return files_checksum(named) if named else None


def backbone_files(backbone: str, pretrained: bool, cache_dir: Path | None = None) -> BackboneFiles:
    source, _, place = backbone.partition(":")
    if source == "local-dir":
        return _in_folder(Path(place), pretrained)
    if source == "hf-hub":
        return _on_hub(place, pretrained)
    if backbone in SMALL_CNNS or not pretrained:
        return BackboneFiles()
    location = _location(backbone, cache_dir)
    if location.get("hf_hub_id") and not location.get("file"):
        repository, _, revision = location["hf_hub_id"].partition("@")
        return _hub_weights(repository, revision or None, location)
    weights = Path(location["file"]) if location.get("file") else _from_url(backbone, location.get("url"))
    return BackboneFiles(None, weights, bool(location.get("custom_load")))


def _in_folder(folder: Path, pretrained: bool) -> BackboneFiles:
    if not folder.is_dir():
        raise UserError(f"the backbone's folder {folder} does not exist")
    if not (folder / _CONFIG).is_file():
        raise UserError(f"the backbone's folder {folder} has no {_CONFIG}")
    if not pretrained:
        return BackboneFiles(folder / _CONFIG)
    for pattern in _FOLDER_WEIGHTS:
        if found := sorted(path for path in folder.glob(pattern) if not path.name.startswith("._")):
            return BackboneFiles(folder / _CONFIG, found[0])
    raise UserError(f"the backbone's folder {folder} has no weights: a .safetensors, .pth, .pth.tar or .bin file")


def _on_hub(model: str, pretrained: bool) -> BackboneFiles:
    repository, _, revision = model.partition("@")
    config = hub_file(repository, [_CONFIG], revision or None)
    if not pretrained:
        return BackboneFiles(config)
    stated = read_json(config)
    commit = config.parent.name  # The cache names a snapshot's folder after its commit.
    return _hub_weights(repository, commit, stated.get("pretrained_cfg", stated), config)


def _hub_weights(
    repository: str, revision: str | None, location: dict[str, Any], config: Path | None = None
) -> BackboneFiles:
    name = location.get("hf_hub_filename") or _HUB_WEIGHTS
    custom_load = location.get("custom_load") == "hf"
    twins = [_SAFE_TWINS.get(name, f"{name.removesuffix('.bin')}.safetensors")] if name.endswith(".bin") else []
    return BackboneFiles(config, hub_file(repository, [*twins, name], revision), custom_load)


def _location(backbone: str, cache_dir: Path | None) -> dict[str, Any]:
    """Where timm's registry says that the weights are. Importing timm takes seconds, so this is remembered."""
    if backbone in PARAMETER_COUNTS:
        return {"hf_hub_id": f"timm/{backbone}"}
    note = cache_dir and cache_dir / "backbones" / f"{digest(backbone, importlib.metadata.version('timm'))}.json"
    if note and "timm" not in sys.modules:  # A plug-in that imported timm may have changed its registry.
        with suppress(OSError, ValueError):
            return read_json(note)
    import timm

    config = timm.models.get_pretrained_cfg(backbone)
    location = {key: getattr(config, key, None) for key in _LOCATION_KEYS}
    if note and not location["file"] and not note.exists():
        with suppress(OSError):
            write_json(note, location)
    return location


def _from_url(backbone: str, url: str | None) -> Path:
    """A few of timm's weights are not on the hub. It keeps those in torch's cache."""
    import torch
    from huggingface_hub import constants

    if not url:
        raise UserError(f"timm has no weights for the backbone {backbone}")
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.exists():
        if constants.HF_HUB_OFFLINE:
            raise UserError(
                f"HF_HUB_OFFLINE is set, so the weights of {backbone} cannot be fetched from {url} to {path}"
            )
        with fetching(backbone):
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
    return path
