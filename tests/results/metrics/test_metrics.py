import math
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

from oodbench.core.errors import UserError
from oodbench.results.metrics import METRICS, check_metric
from oodbench.results.predictions import FILE_NAME, Predictions, PredictionSet, Unavailable, read_predictions

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def drawn(seed, n, n_classes, sharpness=3.0):
    random = np.random.default_rng(seed)
    labels = np.r_[np.arange(n_classes), random.choice(n_classes, n - n_classes, p=random.dirichlet([2] * n_classes))]
    logits = sharpness * (random.normal(size=(n, n_classes)) + 1.5 * np.eye(n_classes)[labels])
    return logits.astype(np.float32), labels, random.integers(-1, 3, n)


def expected(probabilities, labels, groups, weights):
    predicted, confidence, n_classes = probabilities.argmax(1), probabilities.max(1), probabilities.shape[1]
    edges, given = np.linspace(0, 1, 16), {"sample_weight": weights}
    bins = [(low < confidence) & (confidence <= high) for low, high in pairwise(edges)]
    scores = probabilities[:, 1] if n_classes == 2 else probabilities
    return {
        "accuracy": sk.accuracy_score(labels, predicted, **given),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted, **given),
        "macro_f1": sk.f1_score(labels, predicted, average="macro", **given),
        "worst_class": sk.recall_score(labels, predicted, average=None, **given).min(),
        "worst_group": min(
            sk.accuracy_score(labels, predicted, sample_weight=weights * (groups == g)) for g in range(3)
        ),
        "auroc": sk.roc_auc_score(labels, scores, multi_class="ovr", **given),
        "nll": sk.log_loss(labels, probabilities, **given),
        "ece": sum(abs(weights[b] @ (confidence[b] - (predicted == labels)[b])) for b in bins) / weights.sum(),
    }


@pytest.mark.parametrize(("n_classes", "sharpness"), [(2, 1), (2, 30), (7, 3), (7, 0.1), (20, 10)])
def test_pooled_domains_give_scikit_learns_figures_with_each_domain_weighing_the_same(n_classes, sharpness):
    parts = [drawn(seed, n, n_classes, sharpness) for seed, n in enumerate([60, 400])]
    # Whole numbers make ties, and survive the rounding exactly.
    parts = [(np.round(8 * logits) / 8, labels, groups) for logits, labels, groups in parts]
    pooled = Predictions.pooled([Predictions.of(z, y, np.arange(len(y)), groups) for z, y, groups in parts])
    weights = np.r_[np.full(60, 1 / 60), np.full(400, 1 / 400)]
    for name, value in expected(pooled.probabilities, pooled.labels.astype(int), pooled.groups, weights).items():
        assert METRICS[name](pooled) == pytest.approx(value, abs=1e-9), name


@pytest.mark.parametrize("n_classes", [2, 7, 32, 345])
def test_stored_predictions_give_the_figures_of_the_unrounded_logits(tmp_path, n_classes):
    logits, labels, groups = drawn(n_classes, 2000, n_classes)
    written = PredictionSet()
    for step, own in [(0, -logits), (300, logits)]:
        written.add("env0_in", step, Predictions.of(own, labels, np.arange(2000)[::-1], groups))
    PredictionSet.from_arrays(written.arrays()).write(tmp_path)
    stored = read_predictions(tmp_path).get("env0_in", 300)
    assert stored.indices.tolist() == list(range(2000))[::-1]
    for name, value in expected(softmax(logits.astype(float), 1), labels, groups, np.ones(2000)).items():
        if name == "auroc" and n_classes > 32:
            with pytest.raises(Unavailable, match="up to 32 classes"):
                METRICS[name](stored)
        else:
            assert METRICS[name](stored) == pytest.approx(
                value, abs={"nll": 1e-4, "auroc": 1e-4, "ece": 1e-3}.get(name, 1e-12)
            )


@pytest.mark.parametrize(("n_classes", "images", "steps", "limit"), [(7, 5141, 18, 1.5e6), (345, 1000, 6, 45e3)])
def test_the_file_is_small(tmp_path, n_classes, images, steps, limit):
    logits, labels, _ = drawn(0, images, n_classes)
    written = PredictionSet()
    for step in range(steps):
        written.add("env0_in", step, Predictions.of(logits, labels, np.arange(images)))
    written.write(tmp_path)
    assert (tmp_path / FILE_NAME).stat().st_size < limit


def test_rounding_never_moves_the_argmax_and_broken_outputs_are_wrong():
    logits = np.array([[0, 1e-12, 0], [np.nan, 0, 1], [np.inf, 0, 1], [-np.inf, 0, 1e9]])
    predictions = Predictions.of(logits, np.array([1, 0, 0, 2]), np.arange(4))
    assert predictions.hits.tolist() == [True, False, False, True]
    assert predictions.confidence == pytest.approx([1 / 3, 1 / 3, 1 / 3, 1])
    assert METRICS["macro_f1"](predictions) == pytest.approx(2 / 3)


def test_absent_classes_and_groups():
    predictions = Predictions.of(np.eye(4)[[0, 2, 1, 1]], np.array([0, 0, 1, 1]), np.arange(4))
    assert METRICS["balanced_accuracy"](predictions) == 0.75
    assert METRICS["macro_f1"](predictions) == pytest.approx(5 / 9)
    assert math.isnan(METRICS["worst_group"](predictions))
    assert math.isnan(METRICS["auroc"](predictions.take(np.array([0, 1]))))


@pytest.mark.parametrize(
    ("name", "message"), [("f1", "macro_f1"), ("worst_group", "group column"), ("auroc", "has 40")]
)
def test_a_metric_that_the_data_cannot_give_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        check_metric(name, SimpleNamespace(groups=(), classes=range(40)))
