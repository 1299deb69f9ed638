"""Running DSI, or any other predictor, over a folder of the user's pictures."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from tqdm import tqdm

from oodbench.compute.machine import available_cores
from oodbench.core.errors import UserError
from oodbench.core.files import safe_name, whole
from oodbench.core.wording import counted
from oodbench.datasets.reading.decoding import decode, resize
from oodbench.datasets.reading.depth import FULL_DEPTH
from oodbench.datasets.reading.layouts import is_image, walk_files
from oodbench.diffusion.sampling import as_pixels
from oodbench.dsi.cascade import Prediction
from oodbench.training.batches import as_floats
from oodbench.training.evaluation import EVALUATION_BATCH

log = logging.getLogger(__name__)


def predict_pictures(
    predict: Callable[[torch.Tensor], Prediction],
    classes: Sequence[str] | None,
    image_size: int,
    images: Path,
    transfers_dir: Path | None,
    batch_size: int = EVALUATION_BATCH,
    bit_depth: int = FULL_DEPTH,
) -> pd.DataFrame:
    """A row for each picture that can be read. `predict` gets [n, 3, side, side] in [0, 1]."""
    if transfers_dir and images.is_dir() and transfers_dir.resolve().is_relative_to(images.resolve()):
        raise UserError(f"the output should not be inside {images}, where it would pass for input next time")
    paths, folder = _pictures_in(images), images if images.is_dir() else images.parent
    read, frames = partial(_read, image_size=image_size, bit_depth=bit_depth), []
    with ThreadPoolExecutor(available_cores()) as pool:
        for start in tqdm(range(0, len(paths), batch_size), "Predicting", disable=None):
            batch = paths[start : start + batch_size]
            pictures = zip(batch, pool.map(read, batch), strict=True)
            readable = {path.relative_to(folder).as_posix(): own for path, own in pictures if own is not None}
            if not readable:
                continue
            prediction = predict(as_floats(torch.from_numpy(np.stack([*readable.values()])), torch.device("cpu")))
            frames.append(_as_frame(list(readable), prediction, classes))
            saves = [
                pool.submit(_save_png, transfers_dir / safe_name(source) / f"{name}.png", transferred[row])
                for source, transferred in prediction.transferred.items()
                for row, name in enumerate(readable)
                if transfers_dir and prediction.levels[row]
            ]
            for save in saves:
                save.result()
    if not frames:
        raise UserError(f"no picture of {images} could be read")
    return pd.concat(frames, ignore_index=True)


def _read(path: Path, image_size: int, bit_depth: int) -> np.ndarray | None:
    try:
        return resize(decode(path.read_bytes(), str(path), image_size, bit_depth), image_size)
    except (UserError, OSError) as error:
        log.warning("No prediction: %s", error)
        return None


def _as_frame(paths: list[str], prediction: Prediction, classes: Sequence[str] | None) -> pd.DataFrame:
    probabilities = prediction.logits.double().softmax(dim=1).numpy()
    names = list(classes or range(probabilities.shape[1]))
    if len(names) != probabilities.shape[1]:
        raise UserError(f"the classifier gives {probabilities.shape[1]} logits for {len(names)} classes")
    columns = {
        "path": paths,
        "label": [names[label] for label in prediction.labels.tolist()],
        "confidence": prediction.confidences.tolist(),
        "level": prediction.levels.tolist(),
    }
    by_class = pd.DataFrame(probabilities, columns=[f"p_{name}" for name in names])
    return pd.concat([pd.DataFrame(columns), by_class], axis=1)


def _pictures_in(images: Path) -> list[Path]:
    if not images.exists():
        raise UserError(f"{images} does not exist")
    files = [Path(path) for path in walk_files(images)] if images.is_dir() else [images]
    paths = [path for path in files if is_image(path.name)]
    if not paths:
        raise UserError(f"{images} holds no images")
    if others := {*files} - {*paths}:
        log.warning("Left out %s of other kinds than images, such as %s", counted(len(others), "file"), min(others))
    return paths


def _save_png(path: Path, image: torch.Tensor) -> None:
    with whole(path) as scratch:
        Image.fromarray(as_pixels(image).permute(1, 2, 0).numpy()).save(scratch, "PNG", compress_level=1)
