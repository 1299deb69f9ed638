"""Building a backbone by its name, and telling its layers apart."""

import re
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oodbench.networks import OPEN_CLIP, SMALL_CNNS, clip, small
from oodbench.networks.digits import DigitsCNN
from oodbench.networks.weights import backbone_files, needs_quick_gelu

_BLOCK = re.compile(r"(?:trunk\.|transformer\.res)?blocks\.(\d+)\.")
_EMBEDDING = re.compile(r"(trunk\.)?(\w+_token|\w+_embed(ding)?|conv1|norm_pre|ln_pre)\b")


class Backbone(NamedTuple):
    network: Any
    mean: Tensor
    std: Tensor
    """These two are [channels, 1, 1], and describe the images that it was pretrained on."""


def create_backbone(name: str, pretrained: bool, channels: int, image_size: int, plain_gelu: bool = False) -> Backbone:
    network: Any
    if name in SMALL_CNNS:
        network = DigitsCNN(channels, image_size) if name == "digits_cnn" else getattr(small, name)(channels)
        statistics = {"mean": [0.0], "std": [1.0]}
    elif name.startswith(OPEN_CLIP):
        network = clip.image_tower(name, pretrained, image_size)
        statistics = network.preprocess_cfg
    else:
        network = _from_timm(name, pretrained, channels, image_size, needs_quick_gelu(name) and not plain_gelu)
        statistics = network.pretrained_cfg
    mean, std = (
        torch.tensor([values[channel % len(values)] for channel in range(channels)])[:, None, None]
        for values in (statistics["mean"], statistics["std"])
    )
    return Backbone(network.to(memory_format=torch.channels_last), mean, std)


def _from_timm(name: str, pretrained: bool, channels: int, image_size: int, quick_gelu: bool) -> Any:
    import timm

    files = backbone_files(name, pretrained)
    if files.config:
        name = f"local-dir:{files.config.parent}"
    activation = {"act_layer": "quick_gelu"} if quick_gelu else {}
    create = partial(timm.create_model, name, num_classes=0, in_chans=channels, **activation)
    # A model from a folder or the hub states its size only once it exists.
    config = vars(timm.models.get_pretrained_cfg(name)) if timm.is_model(name) else create().pretrained_cfg
    size = {"img_size": image_size} if config.get("fixed_input_size") else {}
    # With no source of its own, timm reads this file and no other.
    overlay = {"source": "", "file": str(files.weights), "custom_load": files.custom_load} if files.weights else None
    return create(pretrained=pretrained, pretrained_cfg_overlay=overlay, **size)


def features_of(backbone: Backbone, images: Tensor, bf16: bool) -> Tensor:
    """Images in [0, 1] to feature vectors of the same type."""
    network, mean, std = backbone
    dtype = torch.bfloat16 if bf16 else images.dtype
    x = torch.addcmul(-mean / std, images, 1 / std).to(dtype, memory_format=torch.channels_last)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16):
        features = network(x)
    return features.to(images.dtype)


def width_of(network: Any) -> int:
    return getattr(network, "head_hidden_size", network.num_features)


def layers_of(network: Any, coarse: bool) -> list[list[nn.Parameter]]:
    """The parameters from the stem to the output, by stage if `coarse` and else by block."""
    if isinstance(network, nn.Sequential):
        layers = [list(stage.parameters()) for stage in network.children()]
    elif hasattr(network, "group_matcher"):
        from timm.models import group_parameters

        named = group_parameters(network, network.group_matcher(coarse=coarse))
        layers = [[network.get_parameter(name) for name in names] for names in named.values()]
    else:
        depths = _transformer_depths(network) or {}
        layers = [[p for p in depths if depths[p] == depth] for depth in sorted(set(depths.values()))]
    return [layer for layer in layers if layer]


def heights(network: Any) -> dict[nn.Parameter, int]:
    """How many layers each parameter lies below the classifier."""
    if depths := _transformer_depths(network):
        top = max(depths.values())
        has_final_norm = any(depths[p] == top and not _BLOCK.match(name) for name, p in network.named_parameters())
        return {parameter: top - depth + (not has_final_norm) for parameter, depth in depths.items()}
    layers = layers_of(network, coarse=False)
    return {parameter: len(layers) - depth for depth, layer in enumerate(layers) for parameter in layer}


def _transformer_depths(network: Any) -> dict[nn.Parameter, int] | None:
    """The embeddings, each block, and the rest. Timm's own grouping counts CLIP's first norm among the rest."""
    named = dict(network.named_parameters())
    blocks = {name: int(found[1]) + 1 for name in named if (found := _BLOCK.match(name))}
    if not blocks or not any(re.match(r"(trunk\.)?(patch_embed|class_embedding)\b", name) for name in named):
        return None
    rest = max(blocks.values()) + 1
    return {p: blocks.get(name, 0 if _EMBEDDING.match(name) else rest) for name, p in named.items()}
