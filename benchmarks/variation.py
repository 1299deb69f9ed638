"""`variation.measure` against direct kernel summation, and its memory with 1,000 classes."""

import argparse
import resource
import time

import torch
from torch import Tensor

from oodbench.variation import measure

GRID_POINTS = 10_000


def samples(classes: int, domains: int, per_cell: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features like a ResNet's: rectified, with a mean for each class and domain."""
    torch.manual_seed(0)
    cells = torch.arange(classes * domains).repeat_interleave(per_cell)
    features = torch.randn(len(cells), width).add_(0.5 * torch.randn(classes * domains, width)[cells]).relu_()
    return features, cells // domains, cells % domains


def direct_variation(cells: Tensor, bandwidth: float) -> Tensor:
    """[feature, class, domain, sample] values to each feature's variation, with every kernel summed at every point."""
    variations = []
    for feature in cells:
        grid = torch.linspace(feature.min() - 4 * bandwidth, feature.max() + 4 * bandwidth, GRID_POINTS)
        # One cell at a time stays in the cache, which is the fastest way that we found to do this.
        sums = [
            (cell[:, None] - grid).square_().mul_(-0.5 / bandwidth**2).clamp_(min=-60).exp_().sum(dim=0)
            for cell in feature.flatten(0, 1)
        ]
        masses = torch.stack(sums).unflatten(0, feature.shape[:2])
        masses /= masses.sum(dim=2, keepdim=True)
        variations.append(torch.cdist(masses, masses, p=1).max() / 2)
    return torch.stack(variations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--many_class_features", type=int, default=2048)
    many_class_features = parser.parse_args().many_class_features

    features, labels, domains = samples(classes=7, domains=4, per_cell=70, width=2048)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        measures = measure(features, labels, domains)
        seconds.append(time.perf_counter() - started)
    fast = sorted(seconds)[2]
    started = time.perf_counter()
    direct = direct_variation(features.T.reshape(-1, 7, 4, 70), measures.bandwidth)
    slow = time.perf_counter() - started
    print(f"2,048 features, 7 classes, 4 domains, 70 samples a cell: {fast:.3f} s (median of 5)")
    print(f"direct summation on {GRID_POINTS:,} points: {slow:.1f} s, {slow / fast:.0f}x as long")
    print(f"largest difference: {(direct - measures.variation).abs().max():.4f}", flush=True)

    arguments = samples(classes=1000, domains=3, per_cell=10, width=many_class_features)
    started = time.perf_counter()
    measure(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{many_class_features:,} features, 1,000 classes, 3 domains, 10 samples a cell:"
        f" {time.perf_counter() - started:.0f} s"
    )
    print(f"peak memory of the process: {peak:.2f} GB")


if __name__ == "__main__":
    main()
