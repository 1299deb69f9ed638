"""Running DSI over a folder of the user's pictures."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
) -> pd.DataFrame:
    if transfers_dir and images.is_dir() and transfers_dir.resolve().is_relative_to(images.resolve()):
        raise UserError(f"the output should not be inside {images}, where it would pass for input next time")
    paths, folder = _pictures_in(images), images if images.is_dir() else images.parent

    def read(path: Path) -> np.ndarray:
        return resize(decode(path.read_bytes(), str(path), image_size), image_size)

    rows = []
    with ThreadPoolExecutor(available_cores()) as pool:
        for start in tqdm(range(0, len(paths), EVALUATION_BATCH), "Predicting", disable=None):
            batch = paths[start : start + EVALUATION_BATCH]
            pixels = torch.from_numpy(np.stack(list(pool.map(read, batch))))
            prediction = predict(as_floats(pixels, torch.device("cpu")))
            saves = []
            for row, path in enumerate(batch):
                name = path.relative_to(folder).as_posix()
                label, level = int(prediction.labels[row]), int(prediction.levels[row])
                rows.append((name, classes[label] if classes else label, float(prediction.confidences[row]), level))
                if transfers_dir and level:
                    for source, transferred in prediction.transferred.items():
                        destination = transfers_dir / safe_name(source) / f"{name}.png"
                        saves.append(pool.submit(_save_png, destination, transferred[row]))
            for save in saves:
                save.result()
    return pd.DataFrame(rows, columns=["path", "label", "confidence", "level"])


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
