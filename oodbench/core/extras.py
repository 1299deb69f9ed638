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


def require_extra(extra: str, feature: str) -> None:
    if missing := [module for module in _MODULES[extra] if not find_spec(module)]:
        raise UserError(
            f"{feature} needs {' and '.join(missing)}: install oodbench's {extra} extra, "
            f'with pip install ".[{extra}]" in its source folder'
        )
