"""Scoring a model on splits, and measuring its features' variation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodbench.datasets.trial import TrialData
from oodbench.results.parts import scored_split
from oodbench.results.scores import mean_variation
from oodbench.training.batches import as_floats, prefetched, staged
from oodbench.training.runner import Runner
from oodbench.training.spec import TrainSpec
from oodbench.variation.measures import Measures, Undefined, measure

EVALUATION_BATCH = 64
"""DomainBed's. It matters to MTL and ARM, whose predictions depend on the batch."""
_PIXELS_PER_LOAD = 2**21


class Diverged(ArithmeticError):
    pass


class Scored(NamedTuple):
    accuracy: float
    loss: float
    features: Tensor
    """Empty unless they were asked for."""
    labels: Tensor


def score(runner: Runner, data: TrialData, env: int, indices: np.ndarray, with_features: bool = False) -> Scored:
    with runner.algorithm.evaluating():
        return _score(runner, data, env, indices, with_features)


def _score(runner: Runner, data: TrialData, env: int, indices: np.ndarray, with_features: bool) -> Scored:
    device, images = runner.algorithm.task.device, data.images(env)
    labels = torch.from_numpy(data.labels(env)[indices]).to(device)
    load_size = EVALUATION_BATCH * max(1, _PIXELS_PER_LOAD // (EVALUATION_BATCH * data.dataset.image_size**2))
    loads = np.split(indices, range(load_size, len(indices), load_size))
    kept, totals = [], torch.zeros(2, dtype=torch.float64, device=device)
    loaded = prefetched(lambda load: staged([images[load]], device), loads)
    for pixels, truth in zip(loaded, labels.split(load_size), strict=True):
        outputs = [runner.infer(batch) for batch in as_floats(pixels, device).split(EVALUATION_BATCH)]
        logits = torch.cat([output["logits"] for output in outputs])
        # Argmax would turn a NaN into a class, which is sometimes the right one.
        totals[0] += ((logits.argmax(dim=1) == truth) & logits.isfinite().all(dim=1)).sum()
        totals[1] += torch.nn.functional.cross_entropy(logits, truth, reduction="sum")
        kept += [output["features"] for output in outputs] if with_features else [logits.new_empty(0)]
    accuracy, loss = (total / len(indices) for total in totals.tolist())
    return Scored(accuracy, loss, torch.cat(kept), labels)


def measure_domains(splits: Sequence[Scored], distance: str, bandwidth: float | None = None) -> Measures:
    return measure(*pooled(splits), bandwidth, distance)


def pooled(splits: Sequence[Scored]) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and domains."""
    domains = [torch.full_like(split.labels, domain) for domain, split in enumerate(splits)]
    return torch.cat([s.features for s in splits]), torch.cat([s.labels for s in splits]), torch.cat(domains)


def validate(runner: Runner, data: TrialData, spec: TrainSpec, with_features: bool = False) -> list[Scored]:
    """Each training domain's out-split."""
    held_out = {env: scored_split(data, env, spec.protocol).outside for env in spec.train_envs}
    splits = [score(runner, data, env, indices, with_features) for env, indices in held_out.items()]
    if not np.isfinite([split.loss for split in splits]).all():
        raise Diverged("the validation loss is not finite")
    return splits


def evaluate(runner: Runner, data: TrialData, spec: TrainSpec) -> tuple[dict[str, Any], Tensor | None]:
    """A checkpoint's figures, and its [2, features] variation and informativeness where they are defined."""
    protocol = spec.protocol
    samples = protocol.variation_samples if len(spec.train_envs) > 1 and not spec.auxiliary else None
    splits = validate(runner, data, spec, with_features=samples == "validation")
    figures: dict[str, Any] = {f"env{env}_out_acc": s.accuracy for env, s in zip(spec.train_envs, splits, strict=True)}
    if samples == "training" or spec.score_training_splits:
        inside = [score(runner, data, env, data.split(env).inside, samples == "training") for env in spec.train_envs]
        figures |= {f"env{env}_in_acc": s.accuracy for env, s in zip(spec.train_envs, inside, strict=True)}
        splits = inside if samples == "training" else splits

    for env in range(len(protocol.domains)):
        if env not in spec.train_envs:
            split = scored_split(data, env, protocol, tested=env in spec.test_envs)
            figures[f"env{env}_out_acc"] = score(runner, data, env, split.outside).accuracy
            if env in spec.test_envs:
                figures[f"env{env}_in_acc"] = score(runner, data, env, split.inside).accuracy

    try:
        measures = measure_domains(splits, protocol.variation_distance) if samples else None
    except Undefined:
        measures = None
    if measures is None:
        return figures, None
    per_feature = torch.stack([measures.variation, measures.informativeness]).cpu()
    variation, informativeness = per_feature.numpy()
    figures["variation"] = mean_variation(variation, informativeness, spec.delta)
    figures["variation_delta"] = spec.delta
    figures["informative_features"] = int((informativeness >= spec.delta).sum())
    return figures, per_feature
