"""Confusions, calibration and mistakes, against scikit-learn and plain sorting."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from oodbench.reports import Report
from oodbench.reports.figures.cell_figures import cell_figures
from oodbench.results.catalogue import Catalogue
from tests.reports.fake_runs import write_predicted_run


def guesses(n_classes, seed):
    labels = np.arange(900) % n_classes
    # Quarters survive being stored in half precision.
    logits = np.random.default_rng(seed).normal(0, 8, (900, n_classes)).round() / 4 + 2 * np.eye(n_classes)[labels]
    return logits, labels


def figures(root, trials):
    """Each trial's first checkpoint is picked, and its second is worse."""
    for trial, (logits, labels) in enumerate(trials):
        perfect = np.eye(logits.shape[1])[labels]
        write_predicted_run(
            root, [(perfect, labels), (-perfect, labels)], [(logits, labels), (perfect, labels)], trial=trial
        )
    (view,) = Report(root, ["validation"]).views
    catalogue = Catalogue([str(label) for label in range(trials[0][0].shape[1])], [], ["a", "b", "c"], [None] * 3)
    return cell_figures(view, view.lines[0], view.sheet.columns[0], catalogue)


@pytest.mark.parametrize("n_classes", [2, 7, 12, 13, 150])
def test_the_figures_are_scikit_learns(tmp_path, n_classes):
    trials = [guesses(n_classes, seed) for seed in range(2)]
    found = figures(tmp_path, trials)
    logits, labels = map(np.concatenate, zip(*trials, strict=True))
    predicted, confidence = logits.argmax(1), softmax(logits, 1).max(1)

    expected, kept = confusion_matrix(labels, predicted), list(map(int, found.confusion.true_names))
    assert len(kept) == (n_classes if n_classes <= 12 else 8)
    assert np.array_equal(found.confusion.counts[:, : len(kept)], expected[np.ix_(kept, kept)])
    assert np.array_equal(found.confusion.counts.sum(1), expected[kept].sum(1))
    square = found.confusion.counts[:, : len(kept)]
    assert (square - np.diag(square.diagonal())).max() == (expected - np.diag(expected.diagonal())).max()

    _, shares, curve, _ = found.calibration.charts[0].series
    accuracy, mean_confidence = calibration_curve(predicted == labels, confidence, n_bins=15, strategy="uniform")
    # Beyond 32 classes the confidence itself is rounded, which moves a few images to the next bin.
    tolerance = 1e-6 if n_classes <= 32 else 0.5
    assert curve.x == pytest.approx(100 * mean_confidence, abs=tolerance)
    assert curve.y == pytest.approx(100 * accuracy, abs=tolerance)
    assert sum(shares.y) == pytest.approx(100)

    worst = np.where(predicted != labels, confidence, 0).reshape(2, -1).max(0)
    assert [mistake.confidence for mistake in found.mistakes] == pytest.approx(sorted(worst)[:-7:-1], abs=1e-3)
    for mistake in found.mistakes:
        assert worst[mistake.image] == pytest.approx(mistake.confidence, abs=1e-3)
        assert labels[mistake.image] == mistake.label != mistake.predicted


def test_outputs_that_are_not_numbers_are_counted_as_no_class(tmp_path):
    found = figures(tmp_path, [(np.array([[np.nan, 0], [0, 1], [0, 1]]), np.array([0, 0, 1]))])
    assert found.confusion.predicted_names == ["0", "1", "no answer"]
    assert found.confusion.counts.tolist() == [[0, 1, 1], [0, 1, 0]]
    assert [mistake.image for mistake in found.mistakes] == [1]
