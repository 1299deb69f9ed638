"""The files that a backbone starts from. Planning checksums them without torch, and the featurizer loads the same."""

import importlib.metadata
import re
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
from oodbench.networks import OPEN_CLIP, PROTOCOL_BACKBONES, SMALL_CNNS, check_backbone

_CONFIG = "config.json"
_HUB_WEIGHTS = "pytorch_model.bin"
_SAFE_TWINS = {_HUB_WEIGHTS: "model.safetensors", "open_clip_pytorch_model.bin": "open_clip_model.safetensors"}
_FOLDER_WEIGHTS = (
    *("model.safetensors", _HUB_WEIGHTS, "pytorch_model.pth", "model.pth", "open_clip_model.safetensors"),
    *(f"open_clip_pytorch_model.{suffix}" for suffix in ("safetensors", "bin", "pth")),
    *("*.safetensors", "*.pth", "*.pth.tar", "*.bin"),
)
"""In timm's order of preference."""
_CLIP_CONFIG = "open_clip_config.json"
_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_NATIVELY_QUICK_GELU = re.compile(
    r"vit_\w+_clip_\d+\.(openai|metaclip_400m|metaclip_2pt5b|dfn5b)|vit_base_patch32_clip_224\.laion400m_e32"
    r"|vit_large_patch14_clip_224\.dfn2b|vit_huge_patch14_clip_(224\.metaclip2_worldwide|378)"
)
_LOCATION_KEYS = ("file", "hf_hub_id", "hf_hub_filename", "url", "custom_load")


@dataclass(frozen=True)
class BackboneFiles:
    config: Path | None = None
    """Only where timm's registry does not describe the network."""
    weights: Path | None = None
    custom_load: bool = False
    """The weights are in a format that only the network's own class reads."""


def initial_weights(backbone: str, pretrained: bool, cache_dir: Path | None) -> str | None:
    """A checksum of the files that the backbone starts from, fetched if need be. None if it reads none."""
    check_backbone(backbone, pretrained, cache_dir)
    files = backbone_files(backbone, pretrained, cache_dir)
    named = {path.name: path for path in (files.config, files.weights) if path}
    checksum = files_checksum(named) if named else None
    return digest(checksum, "QuickGELU") if needs_quick_gelu(backbone) else checksum


def needs_quick_gelu(backbone: str) -> bool:
    """Whether the weights were trained with that activation, though timm builds this name with plain GELU."""
    return bool(_NATIVELY_QUICK_GELU.fullmatch(backbone.removeprefix("hf-hub:timm/").partition("@")[0]))


def clip_config(backbone: str) -> dict[str, Any]:
    path = backbone_files(backbone, pretrained=False).config
    assert path
    with suppress(ValueError, KeyError, TypeError):
        if {"embed_dim", "vision_cfg"} <= set(config := read_json(path)["model_cfg"]):
            return config
    raise UserError(f"{path} should be JSON with a model_cfg that has embed_dim and vision_cfg")


def backbone_files(backbone: str, pretrained: bool, cache_dir: Path | None = None) -> BackboneFiles:
    source, _, place = backbone.partition(":")
    if backbone.startswith(OPEN_CLIP):
        return _clip_files(place.removeprefix("hf-hub:").removeprefix("local-dir:"), pretrained)
    if source == "local-dir":
        return _in_folder(Path(place), pretrained, _CONFIG, _FOLDER_WEIGHTS)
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


def _clip_files(place: str, pretrained: bool) -> BackboneFiles:
    if Path(place).expanduser().is_dir() or place.startswith(("/", ".", "~")):
        return _in_folder(
            Path(place).expanduser(), pretrained, _CLIP_CONFIG, (*_CLIP_WEIGHTS, "*.safetensors", "*.bin")
        )
    if place.count("/") != 1:
        example = f"{OPEN_CLIP}timm/vit_base_patch32_clip_224.openai"
        raise UserError(f"{place!r} is neither a folder nor a hub repository, as in {example}")
    repository, _, revision = place.partition("@")
    config = hub_file(repository, [_CLIP_CONFIG], revision or None)
    if not pretrained:
        return BackboneFiles(config)
    commit = config.parent.name
    if b"hf_tokenizer_name" in config.read_bytes():  # A job may be offline when it needs them.
        for name in _TOKENIZER_FILES:
            hub_file(repository, [name], commit)
    return BackboneFiles(config, hub_file(repository, _CLIP_WEIGHTS, commit))


def _in_folder(folder: Path, pretrained: bool, config: str, patterns: tuple[str, ...]) -> BackboneFiles:
    if not folder.is_dir():
        raise UserError(f"the backbone's folder {folder} does not exist")
    if not (folder / config).is_file():
        raise UserError(f"the backbone's folder {folder} has no {config}")
    if not pretrained:
        return BackboneFiles(folder / config)
    for pattern in patterns:
        if found := sorted(path for path in folder.glob(pattern) if not path.name.startswith("._")):
            return BackboneFiles(folder / config, found[0])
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
    if backbone in PROTOCOL_BACKBONES:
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
