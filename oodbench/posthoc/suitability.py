"""What planning can tell about a model without building it."""

import re

from oodbench.algorithms import Algorithm
from oodbench.training.spec import algorithm_class

_NO_NORM = r"digits_cnn|vgg\d+$|(dm_|eca_)?nfnet_|nf_"
_OTHER_NORMS = (
    r"mnist_cnn|(vit|deit3?|beit(v2)?|eva(02)?|samvit|flexivit|aimv2)_.*(patch|small|base|large)|swin|convnext"
    r"|(g?mixer|resmlp|gmlp)_|resnet\w+_gn$|resnetv2_\w+_bit$"
)
_HYBRID = r"vit_\w*(resnet|mci)"
"""Transformers on a stem with BatchNorm."""


def _architecture(backbone: str) -> str:
    """Timm's name for it, where the backbone's name tells."""
    return re.sub(r"^(hf-hub|open_clip):timm/", "", backbone).partition(".")[0]


def lacks_any_norm(backbone: str) -> bool:
    return bool(re.match(_NO_NORM, _architecture(backbone)))


def lacks_batch_norm(backbone: str) -> bool:
    """False too where the name does not tell, as a folder's does not. The job then checks the model itself."""
    name = _architecture(backbone)
    is_clip_transformer = backbone.startswith("open_clip:") and "CLIP-ViT-" in backbone
    is_known = re.match(_OTHER_NORMS, name) and not re.match(_HYBRID, name)
    return bool(is_known or is_clip_transformer or lacks_any_norm(backbone))


def overrides(algorithm: str, *methods: str) -> bool:
    return any(getattr(algorithm_class(algorithm), name) is not getattr(Algorithm, name) for name in methods)
