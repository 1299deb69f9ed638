"""The files of a given or pretrained denoiser. Planning checksums them without torch, and the loaders read the same."""

from collections.abc import Iterable
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.core.hashing import files_checksum, model_checksum
from oodbench.core.hub import hub_folder

LORA_FILE = "pytorch_lora_weights.safetensors"
_WEIGHTS = "diffusion_pytorch_model"
_SCHEDULE = "scheduler_config.json"
_NETWORKS = {"": _WEIGHTS, "unet/": _WEIGHTS, "vae/": _WEIGHTS, "text_encoder/": "model"}
_CONFIGS = (
    _SCHEDULE,
    f"scheduler/{_SCHEDULE}",
    "tokenizer/*.json",
    "tokenizer/*.txt",
    *(f"{part}config.json" for part in _NETWORKS),
)


def denoiser_checksum(model: str) -> str:
    """A checksum of a folder, or of the files that are read of a hub id, fetched if need be."""
    folder = denoiser_folder(model)
    if Path(model).expanduser().is_dir():
        return model_checksum(folder)
    weights = [name for part in _NETWORKS for name in _weight_files(part, weights_variant(folder, part))]
    paths = (path for pattern in (LORA_FILE, *_CONFIGS, *weights) for path in folder.glob(pattern))
    return files_checksum({path.relative_to(folder).as_posix(): path for path in paths})


def denoiser_folder(model: str | Path) -> Path:
    """The folder itself, or a hub id's snapshot. A whole one in the cache is used without asking the hub."""
    if (path := Path(model).expanduser()).is_dir():
        refuse_sdxl(path, str(model))
        return path
    model = str(model)
    if model.startswith((".", "/", "~")) or model.count("/") != 1:
        raise UserError(f"the model {model} is neither a folder nor a hub id of the form owner/name")
    # Stable Diffusion's repository holds tens of gigabytes, so each request asks only for what is still missing.
    folder = hub_folder(model, _CONFIGS, cached=True)
    if not (folder and _is_whole(folder)):
        folder = hub_folder(model, [LORA_FILE, *_CONFIGS], cached=False)
    if folder:
        refuse_sdxl(folder, model)
    for variant in (None, "fp16"):
        if folder and not _is_whole(folder):
            parts = [part for part in _NETWORKS if not _has_network(folder, part)]
            names = [name for part in parts for name in _weight_files(part, variant)]
            folder = hub_folder(model, [*_CONFIGS, *names], cached=False)
    if folder and _is_whole(folder):
        return folder
    raise UserError(
        f"the model {model} is not a LoRA or a diffusers pipeline with .safetensors weights, "
        "or only part of it is cached and the hub is out of reach"
    )


def schedule_steps(model: str, base: str | None) -> int:
    """The length of a model's noise schedule. A LoRA or a lone U-Net has its base's."""
    folder = denoiser_folder(model)
    for path in (folder / "scheduler" / _SCHEDULE, folder / _SCHEDULE):
        if path.exists():
            return read_json(path).get("num_train_timesteps", 1000)
    if base is None:
        raise UserError(f"the model {model} has no {_SCHEDULE}")
    return schedule_steps(base, None)


def refuse_sdxl(folder: Path, model: str) -> None:
    """Its U-Net also wants a second text encoder's output and the image's size."""
    config = folder / "unet/config.json"
    if config.exists() and read_json(config).get("addition_embed_type") == "text_time":
        raise UserError(f"{model} is Stable Diffusion XL (SDXL), which DSI cannot use; take a Stable Diffusion 1.x")


def weights_variant(folder: Path, part: str) -> str | None:
    """Diffusers' `variant` for a part such as `unet/`: fp16 where those are its only weights."""
    return "fp16" if not _has_weights(folder, part, None) and _has_weights(folder, part, "fp16") else None


def _weight_files(part: str, variant: str | None) -> tuple[str, str, str]:
    """The weights in one file, the index of their shards, and a pattern for those."""
    stem, tag = part + _NETWORKS[part], f".{variant}" if variant else ""
    return f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json", f"{stem}{tag}-?????-of-?????.safetensors"


def _is_whole(folder: Path) -> bool:
    if (folder / LORA_FILE).exists():
        return True
    unet = "unet/" if (folder / "unet").is_dir() else ""
    scheduler = folder / "scheduler" if (folder / "scheduler").is_dir() else folder
    if not (_has_network(folder, unet) and (scheduler / _SCHEDULE).exists()):
        return False
    if read_json(folder / unet / "config.json").get("_class_name") != "UNet2DConditionModel":
        return True
    tokenizer = {path.name for path in folder.glob("tokenizer/*")}
    has_vocabulary = "tokenizer.json" in tokenizer or {"vocab.json", "merges.txt"} <= tokenizer
    has_networks = _has_network(folder, "vae/") and _has_network(folder, "text_encoder/")
    return has_networks and has_vocabulary and "tokenizer_config.json" in tokenizer


def _has_network(folder: Path, part: str) -> bool:
    return (folder / part / "config.json").exists() and _has_weights(folder, part, weights_variant(folder, part))


def _has_weights(folder: Path, part: str, variant: str | None) -> bool:
    single, index, _ = (folder / name for name in _weight_files(part, variant))
    shards: Iterable[str] = read_json(index)["weight_map"].values() if index.exists() else [single.name]
    return all((folder / part / name).exists() for name in shards)
