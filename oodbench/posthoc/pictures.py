"""Any post-hoc method but DSI on a folder of the user's pictures."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from oodbench.core.deferred import torch
from oodbench.results.choosing import Choice

if TYPE_CHECKING:
    import pandas as pd

_PICTURES_AT_ONCE = 2048
"""The models are loaded again for each such batch."""


def predict_folder(choice: Choice, images: Path) -> pd.DataFrame:
    from oodbench.diffusion.sampling import as_pixels
    from oodbench.dsi.cascade import Prediction
    from oodbench.dsi.pictures import predict_pictures
    from oodbench.posthoc.deploying import logits_for

    def predict(batch: torch.Tensor) -> Prediction:
        logits = logits_for(choice, as_pixels(batch).permute(0, 2, 3, 1).contiguous().numpy())
        confidences, labels = logits.double().softmax(dim=1).max(dim=1)
        return Prediction(labels, confidences, logits, torch.zeros_like(labels), {})

    applied, protocol = choice.applied, choice.pick.run.protocol
    assert applied and protocol.image_size
    # A method that adapts to a stream must see all of the pictures at once.
    batch_size = sys.maxsize if applied.sees == "stream" else _PICTURES_AT_ONCE
    return predict_pictures(
        predict, applied.record["classes"], protocol.image_size, images, None, batch_size, protocol.bit_depth
    )
