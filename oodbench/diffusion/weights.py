"""The files of a given or pretrained denoiser. Planning checksums them without torch, and the loaders read the same."""

from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.core.files import read_json
from oodbench.core.hashing import files_checksum, model_checksum
from oodbench.core.hub import hub_folder

LORA_FILE = "pytorch_lora_weights.safetensors"
_WEIGHTS = "diffusion_pytorch_model"
_SCHEDULE = "scheduler_config.json"
_NETWORKS = {"": _WEIGHTS, "unet/": _WEIGHTS, "vae/": _WEIGHTS, "text_encoder/": "model"}
_ENDINGS = (".safetensors", ".safetensors.index.json", "-?????-of-?????.safetensors")
_READ = (
    LORA_FILE,
    _SCHEDULE,
    f"scheduler/{_SCHEDULE}",
    "tokenizer/*.json",
    "tokenizer/*.txt",
    *(f"{part}config.json" for part in _NETWORKS),
    *(f"{part}{stem}{ending}" for part, stem in _NETWORKS.items() for ending in _ENDINGS),
)
"""What the loaders read of a repository. Stable Diffusion's holds tens of gigabytes more."""


def denoiser_checksum(model: str) -> str:
    """A checksum of a folder, or of the files that are read of a hub id, fetched if need be."""
    folder = denoiser_folder(model)
    if Path(model).expanduser().is_dir():
        return model_checksum(folder)
    return files_checksum(
        {path.relative_to(folder).as_posix(): path for pattern in _READ for path in folder.glob(pattern)}
    )


def denoiser_folder(model: str | Path) -> Path:
    """The folder itself, or a hub id's snapshot. A whole one in the cache is used without asking the hub."""
    if (path := Path(model).expanduser()).is_dir():
        return path
    model = str(model)
    if model.startswith((".", "/", "~")) or model.count("/") != 1:
        raise UserError(f"the model {model} is neither a folder nor a hub id of the form owner/name")
    for cached in (True, False):
        folder = hub_folder(model, _READ, cached)
        if folder and _is_whole(folder):
            return folder
    raise UserError(
        f"the model {model} is not a LoRA or a diffusers pipeline with .safetensors weights, "
        "or only part of it is cached and the hub is out of reach"
    )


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
    weights = f"{_NETWORKS[part]}.safetensors"
    index = folder / part / f"{weights}.index.json"
    shards = read_json(index)["weight_map"].values() if index.exists() else [weights]
    return all((folder / part / name).exists() for name in {"config.json", *shards})
