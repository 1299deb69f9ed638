"""Libraries that only some features need, by the extra that installs them."""

from importlib.util import find_spec

from oodbench.core.errors import UserError

_MODULES = {
    "clip": ["open_clip"],
    "export": ["onnx", "onnxscript", "onnxruntime"],
    "lora": ["peft"],
    "stable-diffusion": ["transformers", "peft"],
    "tensorboard": ["tensorboard"],
    "wandb": ["wandb"],
}
_PACKAGES = {"open_clip": "open_clip_torch"}
"""Where pip's name is not the module's."""


def require_extra(extra: str, feature: str) -> None:
    if missing := [module for module in _MODULES[extra] if not find_spec(module)]:
        packages = " ".join(_PACKAGES.get(module, module) for module in missing)
        raise UserError(
            f"{feature} needs oodbench's {extra} extra: pip install {packages}, "
            f'or pip install ".[{extra}]" in its source folder'
        )
