"""open_clip's models: the image tower as a backbone, and the text tower's vectors as a classifier."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oodbench.networks.weights import backbone_files, clip_config

_TEXT_BATCH = 64


def image_tower(name: str, pretrained: bool, image_size: int) -> Any:
    config = clip_config(name)
    vision = config["vision_cfg"]
    resized = None if vision.get("image_size", 224) == image_size else image_size
    tower = _model(name, pretrained, resized).visual
    # Timm's models describe themselves by these two.
    tower.num_features = config["embed_dim"]
    blocks = tower.transformer.resblocks if hasattr(tower, "transformer") else ()
    tower.feature_info = [
        {"module": f"transformer.resblocks.{block}", "num_chs": tower.transformer.width} for block in range(len(blocks))
    ]
    return tower


@torch.no_grad()
def text_classifier(name: str, prompts_by_class: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
    """The weight and bias that turn an image's unit vector into the model's own logits."""
    import open_clip

    with torch.random.fork_rng(devices=[]):  # A run goes on alike whether or not it found these in a cache.
        model = _model(name, pretrained=True).eval()
    with _quiet():
        tokenizer = open_clip.get_tokenizer(_as_folder(name))
    tokens = tokenizer([prompt for prompts in prompts_by_class for prompt in prompts])
    vectors = torch.cat([model.encode_text(batch, normalize=True) for batch in tokens.split(_TEXT_BATCH)])
    means = vectors.unflatten(0, (len(prompts_by_class), -1)).mean(dim=1)
    bias = torch.zeros(len(means)) + (0 if model.logit_bias is None else model.logit_bias)
    return F.normalize(means, dim=1) * model.logit_scale.exp(), bias


def _model(name: str, pretrained: bool, image_size: int | None = None) -> Any:
    import open_clip

    with _quiet():
        model = open_clip.create_model(
            _as_folder(name), load_weights=False, pretrained_text=False, force_image_size=image_size
        )
        if pretrained:  # Loaded by name, so that it is the file that was checksummed.
            open_clip.load_checkpoint(model, str(backbone_files(name, pretrained).weights))
    return model


def _as_folder(name: str) -> str:
    config = backbone_files(name, pretrained=False).config
    assert config
    return f"local-dir:{config.parent}"


@contextmanager
def _quiet() -> Iterator[None]:
    """open_clip warns that a model is random just before we load its weights."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
