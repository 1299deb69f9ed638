"""Running DSI over a folder of the user's pictures."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from PIL import Image
from tqdm import tqdm

from oodbench.datasets.decoding import decode, resize
from oodbench.datasets.layouts import is_image, walk_files
from oodbench.diffusion.sampling import as_pixels
from oodbench.errors import UserError
from oodbench.files import safe_name, whole
from oodbench.machine import available_cores
from oodbench.training.batches import as_floats
from oodbench.training.evaluation import EVALUATION_BATCH

if TYPE_CHECKING:
    from oodbench.dsi.wrapper import DSI

log = logging.getLogger(__name__)


def predict_pictures(dsi: "DSI", images: Path, transfers_dir: Path | None) -> pd.DataFrame:
    if not images.exists():
        raise UserError(f"{images} does not exist")
    folder = images if images.is_dir() else images.parent
    if transfers_dir and images.is_dir() and transfers_dir.resolve().is_relative_to(images.resolve()):
        raise UserError(f"the output should not be inside {images}, where it would pass for input next time")
    files = [Path(path) for path in walk_files(images)] if images.is_dir() else [images]
    paths = [path for path in files if is_image(path.name)]
    if not paths:
        raise UserError(f"{images} holds no images")
    if len(paths) < len(files):
        log.warning(
            "Left out %d files that are not images, such as %s", len(files) - len(paths), min({*files} - {*paths})
        )

    def read(path: Path) -> np.ndarray:
        return resize(decode(path.read_bytes(), str(path), dsi.image_size), dsi.image_size)

    rows = []
    with ThreadPoolExecutor(available_cores()) as pool:
        for start in tqdm(range(0, len(paths), EVALUATION_BATCH), "Predicting", disable=None):
            batch = paths[start : start + EVALUATION_BATCH]
            prediction = dsi(as_floats(torch.from_numpy(np.stack(list(pool.map(read, batch)))), torch.device("cpu")))
            for row, path in enumerate(batch):
                name, label, level = path.relative_to(folder), int(prediction.labels[row]), int(prediction.levels[row])
                rows.append(
                    (
                        name.as_posix(),
                        dsi.classes[label] if dsi.classes else label,
                        float(prediction.confidences[row]),
                        level,
                    )
                )
                for source, transferred in prediction.transferred.items():
                    if transfers_dir and level:
                        with whole(transfers_dir / safe_name(source) / f"{name}.png") as scratch:
                            Image.fromarray(as_pixels(transferred[row]).permute(1, 2, 0).numpy()).save(scratch, "PNG")
    return pd.DataFrame(rows, columns=["path", "label", "confidence", "level"])
