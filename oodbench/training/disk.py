"""How much a training run stores, estimated without its data."""

import math
from pathlib import Path

from oodbench.datasets import Dataset
from oodbench.networks.outline import checkpoint_bytes, outline
from oodbench.results.predictions import MAX_FULL_CLASSES
from oodbench.training.spec import SWAD_SUFFIX, TrainSpec, algorithm_class

_USUAL_CLASSES = 10
_BYTES_PER_RECORD = 2300
"""Its line in the results and in the log."""
_OTHER_BYTES = 5000
"""The job's description, its row and the files' headers."""


def feature_width(backbone: str, dataset: Dataset) -> int:
    return outline(backbone, False, dataset.channels, dataset.image_size, Path(dataset.ref.cache_dir)).width


def run_bytes(spec: TrainSpec, dataset: Dataset) -> int:
    width = feature_width(spec.hparams["backbone"], dataset)
    n_classes = getattr(dataset, "n_classes", None) or _USUAL_CLASSES
    has_variation = len(spec.train_envs) > 1 and not spec.auxiliary
    per_image = 1 + 2 * n_classes if n_classes <= MAX_FULL_CLASSES else 6
    per_record = _BYTES_PER_RECORD + 3 * 4 * width * has_variation + per_image * _scored_images(spec, dataset)
    records = _n_records(spec)
    # The selectable ones are the last, the best and the rest of a Pareto front, which grows slowly.
    kept = {"none": 0, "selectable": min(records, 1 + math.log(records) if has_variation else 1.7), "all": records}
    return round(_OTHER_BYTES + records * per_record + kept[spec.keep] * _model_bytes(spec, dataset, width, n_classes))


def _n_records(spec: TrainSpec) -> int:
    steps, every, first = spec.protocol.steps or 1, spec.protocol.checkpoint_freq or 1, spec.protocol.first_checkpoint
    if spec.algorithm.endswith(SWAD_SUFFIX):
        return 1
    return 1 + len(range(math.ceil(first / every) * every, steps - 1, every))


def _scored_images(spec: TrainSpec, dataset: Dataset) -> float:
    protocol, total = spec.protocol, 0.0
    for env, size in enumerate(dataset.expected_sizes):
        held_out = size if env in protocol.validation_envs else size * protocol.holdout_fraction
        total += min(held_out, protocol.max_validation_images or size)
        if env in spec.test_envs:
            total += min((size - held_out) * (1 - protocol.uda_holdout_fraction), protocol.max_test_images or size)
    return total


def _model_bytes(spec: TrainSpec, dataset: Dataset, width: int, n_classes: int) -> float:
    hparams = spec.hparams
    featurizer = checkpoint_bytes(hparams, dataset.channels, dataset.image_size, Path(dataset.ref.cache_dir))
    head = width**2 * 5 / 8 + width / 4 * n_classes if hparams["nonlinear_classifier"] else width * n_classes
    hidden = hparams.get("mlp_width", 0)
    discriminator = hidden * (width + hidden * (hparams.get("mlp_depth", 2) - 2))
    return algorithm_class(spec.algorithm).n_backbones * featurizer + 4 * (head + discriminator) + _OTHER_BYTES / 2
