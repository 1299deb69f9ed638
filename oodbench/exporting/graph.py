"""A network as an ONNX graph, checked against the network itself."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

from oodbench.core.errors import UserError

INPUT, OUTPUT = "images", "logits"
_TRACED_BATCH, _CHECKED_BATCHES = 3, (1, 11)
_TOLERANCE = 1e-3
_LARGEST_EMBEDDED = 2**31 - 2**26
"""ONNX files end at 2 GiB. Larger weights go in a second file."""


def write_onnx(network: nn.Module, channels: int, side: int, path: Path) -> float:
    """Returns the largest difference between the graph's logits and the network's, on random images."""
    random = torch.Generator().manual_seed(0)
    example, *checks = (
        torch.rand(n, channels, side, side, generator=random) for n in (_TRACED_BATCH, *_CHECKED_BATCHES)
    )
    size = sum(tensor.nbytes for tensor in network.state_dict().values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                network,
                (example,),
                path,
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=[{0: torch.export.Dim("n", min=1)}],
                external_data=size > _LARGEST_EMBEDDED,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"this model cannot be written as an ONNX graph for any number of images: {cause}") from None
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    differences = []
    for images in checks:
        with torch.no_grad():
            wanted = network(images).numpy()
        (found,) = session.run([OUTPUT], {INPUT: images.numpy()})
        differences.append(float(np.abs(found - wanted).max()))
        if not differences[-1] <= _TOLERANCE * max(1, np.abs(wanted).max()):
            raise UserError(f"the ONNX graph's logits differ from the model's by {differences[-1]:.3g}")
    return max(differences)
