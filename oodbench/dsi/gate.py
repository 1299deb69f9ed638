"""The reconstruction gate: an image is atypical if no source model restores it as well as source images are."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from oodbench.compute.tensor_files import load_tree
from oodbench.core.errors import UserError

Translate = Callable[[Tensor, float], Tensor]
Errors = Mapping[float, Tensor]
"""By start time, the reconstruction error of each of some images."""

CALIBRATION_FILE = "calibration.safetensors"
CALIBRATION_IMAGES = 2048
"""At most. So many put the share above a 95% cut-off within a point of 5%."""


def reconstruction_errors(translators: Iterable[Translate], images: Tensor, start_time: float) -> Tensor:
    """Each image's mean squared error under the source model that restores it best."""
    # Oodbench's own translators can do it in one call; any other makes a whole transfer.
    quick = [own.in_one_call() if hasattr(own, "in_one_call") else own for own in translators]
    errors = [(own(images, start_time).to(images) - images).square().flatten(1).mean(dim=1) for own in quick]
    return torch.stack(errors).amin(dim=0).cpu()


def is_atypical(errors: Tensor, of_source_images: Tensor, quantile: float) -> Tensor:
    return errors > of_source_images.to(errors).quantile(quantile, interpolation="higher")


def load_calibration(folder: Path) -> Errors:
    """The source validation images' errors, from a folder of logits."""
    if not (folder / CALIBRATION_FILE).exists():
        raise UserError(
            "the reconstruction gate was not calibrated for this model; launch with gate = 'reconstruction', "
            "or, if files were removed, delete transfer/ and launch again"
        )
    return load_tree(folder / CALIBRATION_FILE)["errors"]
