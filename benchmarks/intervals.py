"""How often the tables' 95% intervals over test images hold the true difference, by simulation."""

import argparse

import numpy as np

from benchmarks.timing import print_header, print_row
from oodbench.reports.comparisons import accuracy_half_width, jackknife, jackknife_half_width
from oodbench.results.metrics import METRICS, Predictions

SCENES = {"7 equal classes, 1,000 images": ([1] * 7, 1000), "10:1, 330 images": ([10, 1], 330)}
_POPULATION = 400_000


def two_models(shares: list[int], n: int, random: np.random.Generator) -> list[Predictions]:
    """They find the same images hard, and the first is a little better. Both are overconfident."""
    labels = random.choice(len(shares), n, p=np.divide(shares, sum(shares)))
    groups, truth = random.integers(0, 2, n), np.eye(len(shares))[labels]
    shared = random.normal(size=truth.shape) + np.log(shares) / 2 - 0.5 * groups[:, None] * truth
    logits = (shared + skill * truth + 0.5 * random.normal(size=truth.shape) for skill in (2.0, 1.8))
    return [Predictions.of(3 * own, labels, np.arange(n), groups) for own in logits]


def coverage(name: str, shares: list[int], n: int, repeats: int, population: int = _POPULATION) -> float:
    metric, random, held = METRICS[name], np.random.default_rng(0), 0
    first, second = map(metric, two_models(shares, population, random))
    truth = first - second
    for _ in range(repeats):
        own, base = two_models(shares, n, random)
        if name == "accuracy":
            half_width = accuracy_half_width(int((own.hits & ~base.hits).sum()), int((base.hits & ~own.hits).sum()), n)
        else:
            half_width = jackknife_half_width(jackknife(metric, own) - jackknife(metric, base))
        held += abs(metric(own) - metric(base) - truth) <= half_width
    return held / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=400)
    repeats = parser.parse_args().repeats
    print_header("Metric", *SCENES)
    for name in METRICS:
        print_row(f"`{name}`", *(f"{100 * coverage(name, *scene, repeats):.0f}" for scene in SCENES.values()))


if __name__ == "__main__":
    main()
