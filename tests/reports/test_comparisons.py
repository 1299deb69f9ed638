"""The 95% intervals hold the true difference about that often."""

import numpy as np
import pytest

from benchmarks.intervals import coverage
from oodbench.reports.cells import Cell
from oodbench.reports.comparisons import difference


def test_over_trials_whose_noise_two_rows_and_two_domains_share():
    random, held = np.random.default_rng(0), 0
    for _ in range(1000):
        base = 70 + 5 * random.normal(size=(2, 3))
        own = base + 1 + random.normal(size=3) + random.normal(size=(2, 3))
        low, high = difference(
            *([Cell(values=dict(enumerate(d))) for d in line.tolist()] for line in (own, base))
        ).limits
        held += low <= 1 <= high
    assert 930 <= held <= 970


@pytest.mark.parametrize(("metric", "repeats"), [("accuracy", 1000), ("balanced_accuracy", 150)])
def test_over_images(metric, repeats):
    assert 0.9 <= coverage(metric, [4, 1], 400, repeats, population=100_000) <= 0.99
