"""What planning and a run on cached features need to know of a backbone. A relaunch learns it without torch."""

import importlib.metadata
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.hparams import Hparams
from oodbench.networks import OPEN_CLIP, PROTOCOL_BACKBONES, has_frozen_backbone
from oodbench.networks.notes import noted
from oodbench.networks.weights import clip_config, initial_weights


class Outline(NamedTuple):
    width: int
    parameters: int
    has_stages: bool = True
    """Whether `Featurizer.hooked` reaches its feature maps."""
    has_layers: bool = True
    """Whether its layers' order is known, for layer decay."""


_TYPICAL_TOWER = 90_000_000
"""Parameters, where a configuration does not tell."""


def outline(backbone: str, pretrained: bool, channels: int, image_size: int, cache_dir: Path | None) -> Outline:
    """Refuses a backbone that cannot take such images."""
    if backbone in PROTOCOL_BACKBONES:
        return Outline(*PROTOCOL_BACKBONES[backbone])
    if backbone.startswith(OPEN_CLIP):
        return _of_clip(backbone, channels, image_size)
    configuration = initial_weights(backbone, False, cache_dir)
    key = digest("outline", backbone, pretrained, configuration, channels, image_size, _timm_version())
    return Outline(*noted(cache_dir, key, partial(_measured, backbone, pretrained, channels, image_size)))


def checkpoint_bytes(hparams: Hparams, channels: int, image_size: int, cache_dir: Path | None) -> int:
    """Roughly: the backbone, unless it is frozen, and the adapter."""
    width, parameters, *_ = outline(hparams["backbone"], False, channels, image_size, cache_dir)
    adapter = 2 * width**2 // hparams["adapter_reduction"] if hparams.get("tuning") == "adapter" else 0
    return 4 * (adapter if has_frozen_backbone(hparams) else parameters)


@cache
def _timm_version() -> str:
    return importlib.metadata.version("timm")


def _of_clip(backbone: str, channels: int, image_size: int) -> Outline:
    config = clip_config(backbone)
    vision = {"image_size": 224, "layers": 12, "width": 768, "patch_size": 16, "mlp_ratio": 4} | config["vision_cfg"]
    is_plain_vit = isinstance(vision["layers"], int) and not vision.get("timm_model_name")
    if channels != 3:
        raise UserError(f"the backbone {backbone} takes images with 3 channels, not {channels}")
    if vision["image_size"] != image_size and not (is_plain_vit and image_size % vision["patch_size"] == 0):
        others = f", or another multiple of {vision['patch_size']}" if is_plain_vit else ""
        raise UserError(f"the backbone {backbone} needs dataset_options.image_size = {vision['image_size']}{others}")
    blocks = vision["layers"] if is_plain_vit else 0
    parameters = blocks * (4 + 2 * vision["mlp_ratio"]) * vision["width"] ** 2 or _TYPICAL_TOWER
    return Outline(config["embed_dim"], int(parameters), has_stages=is_plain_vit, has_layers=is_plain_vit)


def _measured(name: str, pretrained: bool, channels: int, image_size: int) -> Outline:
    """With its weights, as timm cannot resize every network's position embeddings."""
    import torch

    from oodbench.networks.backbones import create_backbone, features_of, heights, width_of

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            backbone = create_backbone(name, pretrained, channels, image_size)
            network, called = backbone.network.eval(), set()
            with torch.nn.modules.module.register_module_forward_hook(
                lambda module, _, output: called.add(module) if torch.is_tensor(output) else None
            ):
                features = features_of(backbone, torch.zeros(1, channels, image_size, image_size), bf16=False)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).strip().splitlines()[-1].strip(" \t.") if str(error).strip() else type(error).__name__
            raise UserError(
                f"the backbone {name} cannot take {channels}-channel images of {image_size} pixels ({reason}); "
                "set dataset_options.image_size to the size that it was made for"
            ) from error
    if features.shape != (1, width_of(network)):
        raise UserError(f"the backbone {name} does not give one vector of {width_of(network)} features for an image")
    modules = dict(network.named_modules())
    stages = [modules.get(info["module"]) for info in getattr(network, "feature_info", ())]
    parameters = sum(parameter.numel() for parameter in network.parameters())
    has_layers = len(set(heights(network).values())) > 1
    return Outline(features.shape[1], parameters, bool(stages) and called >= set(stages), has_layers)
