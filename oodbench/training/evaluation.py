"""Scoring a model on splits, and measuring its features' variation."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodbench.core.errors import UserError
from oodbench.datasets.trial import TrialData
from oodbench.results.parts import scored_split
from oodbench.results.predictions import NO_CLASS, Predictions, split_name
from oodbench.results.variations import variation_figures
from oodbench.training.batches import as_floats, prefetched, staged
from oodbench.training.features import FeatureCache
from oodbench.training.runner import Runner
from oodbench.training.spec import MANY_DOMAINS, TrainSpec
from oodbench.variation.measures import Measures, Undefined, measure

EVALUATION_BATCH = 64
"""DomainBed's. It matters to MTL and ARM, whose predictions depend on the batch."""
_PIXELS_PER_LOAD = 2**21
_EMBEDDINGS_PER_LOAD = 16 * EVALUATION_BATCH


class Diverged(ArithmeticError):
    pass


class Scored(NamedTuple):
    accuracy: float
    loss: float
    features: Tensor
    """Empty unless they were asked for."""
    labels: Tensor
    predictions: Predictions


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    predictions: dict[str, Predictions]
    """By split. Training domains' in-splits have none."""
    per_feature: Tensor | None
    """The measures of variation and informativeness, where they are defined."""


def score(
    runner: Runner,
    data: TrialData,
    env: int,
    indices: np.ndarray,
    with_features: bool = False,
    cache: FeatureCache | None = None,
) -> Scored:
    device, domain = runner.algorithm.task.device, data.contents.domains[env]
    features, all_logits = [], []
    with runner.algorithm.evaluating():
        for inputs in _loads(data, env, indices, device, cache):
            outputs = [runner.infer(batch) for batch in inputs.split(EVALUATION_BATCH)]
            all_logits.append(torch.cat([output["logits"] for output in outputs]))
            features += [output["features"] for output in outputs if with_features]
    labels = torch.from_numpy(domain.labels[indices]).to(device)
    losses = [
        torch.nn.functional.cross_entropy(logits, truth, reduction="sum")
        for logits, truth in zip(all_logits, labels.split(len(all_logits[0])), strict=True)
    ]
    logits = torch.cat(all_logits).float().cpu().numpy()
    # Argmax would turn a NaN into a class, which is sometimes the right one.
    predicted = np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), NO_CLASS)
    groups = None if domain.groups is None else domain.groups[indices]
    predictions = Predictions.of(logits, domain.labels[indices], indices, groups, predicted)
    loss = sum(torch.stack(losses).tolist()) / len(indices)
    kept = torch.cat(features) if with_features else labels.new_empty(0)
    return Scored(int(predictions.hits.sum()) / len(indices), loss, kept, labels, predictions)


def _loads(
    data: TrialData, env: int, indices: np.ndarray, device: torch.device, cache: FeatureCache | None
) -> Iterator[Tensor]:
    """The model's inputs, a whole number of batches at a time."""
    if cache:
        for start in range(0, len(indices), _EMBEDDINGS_PER_LOAD):
            yield torch.from_numpy(cache.embeddings(env)[indices[start : start + _EMBEDDINGS_PER_LOAD]]).to(device)
        return
    images = data.images(env)
    size = EVALUATION_BATCH * max(1, _PIXELS_PER_LOAD // (EVALUATION_BATCH * data.dataset.image_size**2))
    loads = np.split(indices, range(size, len(indices), size))
    for pixels in prefetched(lambda load: staged([images[load]], device), loads):
        yield as_floats(pixels, device)


def measure_domains(splits: Sequence[Scored], distance: str, bandwidth: float | None = None) -> Measures:
    return measure(*pooled(splits), bandwidth, distance)


def pooled(splits: Sequence[Scored]) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and domains."""
    domains = [torch.full_like(split.labels, domain) for domain, split in enumerate(splits)]
    return torch.cat([s.features for s in splits]), torch.cat([s.labels for s in splits]), torch.cat(domains)


def largest_domains(splits: dict[int, np.ndarray]) -> list[int]:
    """Those on which variation is measured. It compares every pair, so it cannot take hundreds."""
    filled = [env for env, indices in splits.items() if len(indices)]
    return sorted(sorted(filled, key=lambda env: -len(splits[env]))[:MANY_DOMAINS])


class Evaluator:
    """A run's splits, scored at each checkpoint. An empty split is left out."""

    def __init__(self, runner: Runner, data: TrialData, spec: TrainSpec, cache: FeatureCache | None = None) -> None:
        self._runner, self._data, self._spec, self._cache = runner, data, spec, cache
        protocol, train_envs = spec.protocol, spec.train_envs
        samples = protocol.variation_samples if len(train_envs) > 1 and not spec.auxiliary else None
        splits = {(env, "out"): scored_split(data, env, protocol).outside for env in train_envs}
        if samples == "training" or spec.score_training_splits:
            splits |= {(env, "in"): data.split(env).inside for env in train_envs}
        for env in sorted(set(range(len(protocol.domains))) - set(train_envs)):
            split = scored_split(data, env, protocol, tested=env in spec.test_envs)
            splits[env, "out"] = split.outside
            if env in spec.test_envs:
                splits[env, "in"] = split.inside
        self._splits = {key: indices for key, indices in splits.items() if len(indices)}
        self._validation = [(env, "out") for env in train_envs if (env, "out") in self._splits]
        part = "in" if samples == "training" else "out"
        measured = largest_domains({env: splits[env, part] for env in train_envs}) if samples else []
        self._for_variation = [(env, part) for env in measured] if len(measured) > 1 else []

    def validation_loss(self) -> float:
        """The mean over the training domains' out-splits."""
        if not self._validation:
            raise UserError("no training domain has held-out images, so there is no validation loss")
        losses = [split.loss for split in self._validate(with_features=False).values()]
        return sum(losses) / len(losses)

    def evaluate(self) -> Evaluation:
        scored = self._validate(with_features=True)
        scored |= {key: self._score(key, with_features=True) for key in self._splits if key not in scored}
        figures: dict[str, Any] = {f"{split_name(*key)}_acc": split.accuracy for key, split in scored.items()}
        predictions = {
            split_name(env, part): split.predictions
            for (env, part), split in scored.items()
            if part == "out" or env not in self._spec.train_envs
        }
        per_feature = self._per_feature([scored[key] for key in self._for_variation])
        if per_feature is not None:
            figures |= variation_figures(per_feature.numpy(), self._spec.delta)
        return Evaluation(figures, predictions, per_feature)

    def _validate(self, with_features: bool) -> dict[tuple[int, str], Scored]:
        scored = {key: self._score(key, with_features) for key in self._validation}
        if not np.isfinite([split.loss for split in scored.values()]).all():
            raise Diverged("the validation loss is not finite")
        return scored

    def _score(self, key: tuple[int, str], with_features: bool) -> Scored:
        with_features = with_features and key in self._for_variation
        return score(self._runner, self._data, key[0], self._splits[key], with_features, self._cache)

    def _per_feature(self, splits: list[Scored]) -> Tensor | None:
        try:
            measures = measure_domains(splits, self._spec.protocol.variation_distance) if splits else None
        except Undefined:
            return None
        return measures.stacked() if measures else None
