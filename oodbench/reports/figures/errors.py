"""Where a cell's models go wrong, from their stored predictions: confusions, calibration and confident mistakes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from oodbench.reports.cells import Outcome
from oodbench.reports.figures.charts import GREY, Chart, Panels, Pen, Series
from oodbench.results.metrics.ece import BINS
from oodbench.results.predictions import NO_CLASS, Predictions

MAX_CLASSES = 12
"""With more, a confusion matrix keeps the most confused classes and merges the rest."""
KEPT_CLASSES = 8
N_MISTAKES = 6


class Answers(NamedTuple):
    """An entry for each image and trial."""

    envs: np.ndarray
    indices: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray

    @classmethod
    def of(cls, outcome: Outcome, predictions: Predictions) -> Answers:
        if outcome.group.target is None:
            by_env = outcome.plain_predictions()
            envs = np.repeat(list(by_env), list(map(len, by_env.values())))
        else:
            envs = np.full(len(predictions), outcome.group.target)
        return cls(envs, predictions.indices, predictions.labels, predictions.predicted, predictions.confidence)

    @classmethod
    def joined(cls, trials: Iterable[Answers]) -> Answers:
        return cls(*map(np.concatenate, zip(*trials, strict=True)))


class Confusion(NamedTuple):
    true_names: list[str]
    predicted_names: list[str]
    counts: np.ndarray
    """[true, predicted]."""

    @property
    def shares(self) -> np.ndarray:
        """Of each row."""
        return self.counts / np.maximum(self.counts.sum(axis=1, keepdims=True), 1)


class Mistake(NamedTuple):
    env: int
    image: int
    label: int
    predicted: int
    confidence: float


def confusion(answers: Answers, classes: Sequence[str]) -> Confusion:
    n = len(classes)
    predicted = np.where(answers.predicted == NO_CLASS, n, answers.predicted.astype(np.intp))
    counts = np.bincount(answers.labels.astype(np.intp) * (n + 1) + predicted, minlength=n * (n + 1)).reshape(n, n + 1)
    true_names, predicted_names, unanswered = list(classes), list(classes), counts[:, n:]
    counts = counts[:, :n]
    if n > MAX_CLASSES:
        kept = _most_confused(counts)
        true_names = [classes[label] for label in kept]
        predicted_names = [*true_names, f"{n - len(kept)} others"]
        counts, unanswered = counts[kept], unanswered[kept]
        counts = np.column_stack([counts[:, kept], np.delete(counts, kept, axis=1).sum(axis=1)])
    if unanswered.any():
        return Confusion(true_names, [*predicted_names, "no answer"], np.hstack([counts, unanswered]))
    return Confusion(true_names, predicted_names, counts)


def _most_confused(counts: np.ndarray) -> list[int]:
    """The classes of the most frequent confusions, with each pair side by side."""
    true, predicted = counts.nonzero()
    order = np.lexsort((-counts[true, predicted], true == predicted))
    return list(dict.fromkeys(np.column_stack([true, predicted])[order].ravel().tolist()))[:KEPT_CLASSES]


def calibration(answers: Answers) -> Panels:
    """In the bins of the metric `ece`. Empty ones are left out."""
    bins = np.ceil(BINS * answers.confidence).astype(np.intp)
    sizes = np.bincount(bins)
    confidence, accuracy = (
        (100 * np.bincount(bins, values)[sizes > 0] / sizes[sizes > 0]).tolist()
        for values in (answers.confidence, answers.predicted == answers.labels)
    )
    legend = {"accuracy": Pen(0), "share of the images": Pen(1, "halos"), "calibrated": Pen(GREY, "dotted")}
    series = [
        Series(legend["calibrated"], [0, 100], [0, 100]),
        Series(legend["share of the images"], confidence, (100 * sizes[sizes > 0] / len(bins)).tolist()),
        Series(legend["accuracy"], confidence, accuracy),
        Series(Pen(0, "points"), confidence, accuracy),
    ]
    return Panels([Chart("calibration, %", "confidence, %", series)], legend)


def confident_mistakes(answers: Answers) -> list[Mistake]:
    """The most confident first. An image that several trials get wrong comes once."""
    wrong = np.flatnonzero((answers.predicted != answers.labels) & (answers.predicted != NO_CLASS))
    found: dict[tuple[int, int], Mistake] = {}
    for entry in wrong[np.argsort(-answers.confidence[wrong], kind="stable")]:
        mistake = Mistake(*(column[entry].item() for column in answers))
        found.setdefault((mistake.env, mistake.image), mistake)
        if len(found) == N_MISTAKES:
            break
    return list(found.values())
