"""Applying a method's settings to each part of the data, and scoring them. Only this file sees the test labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oodbench.compute import interruption
from oodbench.core.deferred import torch
from oodbench.core.errors import UserError
from oodbench.core.files import write_json
from oodbench.core.settings import Settings
from oodbench.datasets.trial import TrialData
from oodbench.posthoc.base import Fitted, Method
from oodbench.posthoc.images import Images, Source
from oodbench.posthoc.passes import Passes
from oodbench.results.metrics import METRICS
from oodbench.results.parts import LEAVE_ONE_OUT, Portion, portions
from oodbench.results.posthoc import COST_FIELDS, COSTS, Member, Scores, Tried, best_on
from oodbench.results.predictions import Predictions, PredictionSet, Unavailable
from oodbench.results.protocol import Protocol
from oodbench.results.records import read_run
from oodbench.results.scores import run_value
from oodbench.results.tally import tally

FITTED = "fitted.safetensors"


class Fold(NamedTuple):
    """Models that were trained on the same domains, and the images that they are applied to."""

    members: list[Member]
    options: dict[str, Any]
    train_envs: list[int]
    parts: Mapping[str, Sequence[Portion]]


class Application:
    """One method in one cell. The first fold has the cell's own models; any others each did without a domain."""

    def __init__(
        self, kind: type[Method], root: Path, data: TrialData, protocol: Protocol, metric: str, folds: Sequence[Fold]
    ) -> None:
        self._kind, self._root, self._data, self._protocol, self._metric = kind, root, data, protocol, metric
        self._folds, self._settings = folds, kind.settings(folds[0].options)
        self._predictions = PredictionSet()
        self._fitted: Fitted = {}
        self._timed_on: str | None = None
        self.tried = [Tried(setting.model_dump(), {}) for setting in self._settings]

    def run(self) -> Method:
        """The setting is chosen before any test image is read. Returns the method on the cell's own models."""
        own, *others = self._folds
        self._tune_without_domains(others)
        method, tuning_part = self._prepared(own), LEAVE_ONE_OUT
        for tuning_part in own.parts.keys() - {"test"}:
            self._tune(method, tuning_part, own.parts[tuning_part])
        self._test(method, own.parts["test"], best_on(tuning_part, self._metric, self.tried))
        self._timed_on = method.timed_on()
        return method

    def write(self, folder: Path) -> None:
        """All but the record itself."""
        from oodbench.compute.tensor_files import save_tree

        self._predictions.write(folder)
        if self._kind.fit is not Method.fit:
            save_tree(folder / FITTED, self._fitted)
        costs = [tried.test.model_dump(include=set(COST_FIELDS)) for tried in self.tried]
        write_json(folder / COSTS, {"device": self._timed_on, "settings": costs})

    def _prepared(self, fold: Fold) -> Method:
        method = self._kind(self._root, fold.members, fold.options)
        method.passes = Passes(self._root, self._data, method.stopwatch)
        if self._kind.fit is not Method.fit:
            source = self._source(fold.train_envs)
            method.fits = {setting.model_dump_json(): method.fit(setting, source) for setting in self._settings}
        return method

    def _source(self, envs: Sequence[int]) -> Source:
        data, metric = self._data, METRICS[self._metric]
        training = [Portion("training", env, data.split(env).inside) for env in envs]
        validation = portions("validation", data, self._protocol, envs, None)

        def score(logits_of: Callable[[Images], torch.Tensor]) -> float:
            own = [self._predicted(some, logits_of(self._images(some)).numpy()) for some in validation]
            return metric.sign * metric(Predictions.pooled(own))

        def recorded_score(member: Member) -> float:
            run = read_run(self._root / member.run_id)
            (checkpoint,) = (own for own in run.checkpoints if own.step == member.step)
            return metric.sign * run_value(self._metric, run, checkpoint, envs, "out")

        return Source(list(map(self._images, training)), list(map(self._labels, training)), score, recorded_score)

    def _tune(self, method: Method, part: str, domains: Sequence[Portion]) -> None:
        if domains:
            for setting, tried in zip(self._settings, self.tried, strict=True):
                tried.parts[part] = self._tuning_scores(method, setting, domains)

    def _tune_without_domains(self, folds: Sequence[Fold]) -> None:
        """As in the rule itself, a setting's score is the mean of each domain's."""
        by_fold = []
        for fold in folds:
            method = self._prepared(fold)
            by_fold.append([self._tuning_scores(method, own, fold.parts[LEAVE_ONE_OUT]) for own in self._settings])
        for tried, scores in zip(self.tried, zip(*by_fold, strict=True), strict=False):
            values = [own.metrics[self._metric] for own in scores if own.metrics]
            tried.parts[LEAVE_ONE_OUT] = Scores(
                accuracy=sum(own.accuracy for own in scores) / len(scores),
                metrics={self._metric: sum(values) / len(values)} if values else {},
                denoiser_calls=sum(own.denoiser_calls for own in scores) / len(scores),
            )

    def _tuning_scores(self, method: Method, setting: Settings, domains: Sequence[Portion]) -> Scores:
        images = list(map(self._images, domains))
        logits = [checked_logits(method, some, setting, self._n_classes).numpy() for some in images]
        figures = tally(list(map(self._labels, domains)), [], logits, in_full=False)
        if self._metric != "accuracy":
            figures["metrics"] = _metrics([self._metric], list(map(self._predicted, domains, logits, strict=True)))
        return Scores(**figures, **method.figures(images, setting))

    def _test(self, method: Method, domains: Sequence[Portion], chosen: Tried | None) -> None:
        images, labels = list(map(self._images, domains)), list(map(self._labels, domains))
        plain, base_seconds = _timed(method, images, method.plain_logits)
        for number, (setting, tried) in enumerate(zip(self._settings, self.tried, strict=True)):
            logits, seconds = _timed(
                method, images, lambda some, setting=setting: checked_logits(method, some, setting, self._n_classes)
            )
            predictions = list(map(self._predicted, domains, logits, strict=True))
            figures = tally(labels, plain, logits, in_full=True) | {"metrics": _metrics(list(METRICS), predictions)}
            if method.stage == Method.stage:  # Otherwise earlier jobs did the work, and only the method knows its cost.
                figures |= {"seconds_per_image": seconds, "base_seconds_per_image": base_seconds}
            tried.parts["test"] = Scores(**figures | method.figures(images, setting))
            if tried is chosen:
                self._fitted = method.fits.get(setting.model_dump_json(), {})
                for portion, own in zip(domains, predictions, strict=True):
                    self._predictions.add(portion.name, number, own)

    @property
    def _n_classes(self) -> int:
        return len(self._data.contents.classes)

    def _images(self, portion: Portion) -> Images:
        return Images(portion.name, portion.pixels(self._data), portion.indices, portion)

    def _labels(self, portion: Portion) -> np.ndarray:
        return self._data.labels(portion.env)[portion.indices]

    def _predicted(self, portion: Portion, logits: np.ndarray) -> Predictions:
        groups = self._data.contents.domains[portion.env].groups
        groups = None if groups is None else groups[portion.indices]
        return Predictions.of(logits, self._labels(portion), portion.indices, groups)


def _timed(method: Method, images: Sequence[Images], logits_of: Callable[..., Any]) -> tuple[list[np.ndarray], float]:
    """Each domain's logits, and the seconds per image."""
    start = method.stopwatch.read()
    logits = [logits_of(some).numpy() for some in images]
    return logits, (method.stopwatch.read() - start) / sum(map(len, images))


def _metrics(names: Sequence[str], domains: Sequence[Predictions]) -> dict[str, float]:
    pooled, values = Predictions.pooled(domains), {}
    for name in (name for name in names if name != "accuracy"):
        try:
            values[name] = METRICS[name](pooled)
        except Unavailable:
            continue
    return {name: value for name, value in values.items() if math.isfinite(value)}


def checked_logits(method: Method, images: Images, setting: Settings, n_classes: int) -> torch.Tensor:
    interruption.check()
    # A method that draws random numbers gets the same ones, whatever this process did before.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        logits, shape = method.logits(images, setting), [len(images), n_classes]
    if not isinstance(logits, torch.Tensor) or list(logits.shape) != shape:
        raise UserError(f"{method.name()}.logits() should return a tensor of shape {shape}, a row for each image")
    if not logits.isfinite().all():
        raise UserError(f"{method.name()} gave logits that are not finite, with {setting or 'its settings'}")
    return logits.detach().float().cpu()
