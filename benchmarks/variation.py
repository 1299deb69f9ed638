"""`variation.measure`: against direct summation, with many classes, and as a share of a run. CPU time, one thread."""

import argparse
import resource
import time
from collections.abc import Callable
from unittest import mock

import timm
import torch
from torch import Tensor

from oodbench.compute.hardware import choose_hardware, tune_process
from oodbench.variation import measure, pairs

GRID_POINTS = 10_000
COMPARED_FEATURES = 32
DOMAINNET_IMAGES, DOMAINNET_CHECKPOINTS = 5001 * 5 * 32, 6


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


def timed[T](work: Callable[[], T], repeats: int = 1) -> tuple[T, float]:
    """Its result, and the median of its CPU seconds."""
    seconds = []
    for _ in range(repeats):
        started = time.process_time()
        result = work()
        seconds.append(time.process_time() - started)
    return result, sorted(seconds)[repeats // 2]


def few_classes() -> None:
    small = samples(classes=7, domains=3, per_cell=70, width=512)
    print(f"512 features, 7 classes, 3 domains, 70 samples a cell: {timed(lambda: measure(*small), 9)[1]:.3f} s")
    features, labels, domains = samples(classes=7, domains=4, per_cell=70, width=2048)
    measures, fast = timed(lambda: measure(features, labels, domains), 5)
    print(f"2,048 features, 7 classes, 4 domains, 70 samples a cell: {fast:.3f} s")
    cells = features.T.reshape(-1, 7, 4, 70)[:COMPARED_FEATURES]
    direct, slow = timed(lambda: direct_variation(cells, measures.bandwidth))
    print(f"  direct summation on {GRID_POINTS:,} points: {slow / len(cells) * 2048 / fast:.0f}x as long a feature")
    print(f"  largest difference in {len(cells)}: {(direct - measures.variation[: len(cells)]).abs().max():.4f}")


def many_classes(classes: int, domains: int, per_cell: int, width: int) -> float:
    features, labels, members = samples(classes, domains, per_cell, width)
    measures, seconds = timed(lambda: measure(features, labels, members))
    print(f"{width:,} features, {classes:,} classes, {domains} domains, {per_cell} samples a cell: {seconds:.1f} s")
    with mock.patch.object(pairs, "MAX_EXACT_CLASSES", classes):
        exact = measure(features[:, :COMPARED_FEATURES], labels, members, measures.bandwidth).informativeness
    print(f"  largest difference from all pairs in {len(exact)}: ", end="")
    print(f"{(exact - measures.informativeness[: len(exact)]).abs().max():.4f}")
    print(f"  peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    return seconds


def training_seconds_per_image() -> float:
    """A ResNet-50's forward and backward passes alone, which is less than any run spends."""
    network = timm.create_model("resnet50").eval().to(memory_format=torch.channels_last)
    images = torch.randn(8, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=choose_hardware().bf16):
        return timed(lambda: network(images).sum().backward(), 3)[1] / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--many_class_features", type=int, default=2048)
    width = parser.parse_args().many_class_features
    torch.set_num_threads(1)
    tune_process()
    few_classes()
    many_classes(1000, 3, 10, width)
    measuring = DOMAINNET_CHECKPOINTS * many_classes(345, 5, 62, width)
    training = DOMAINNET_IMAGES * training_seconds_per_image()
    print(
        f"a DomainNet run: {measuring:.0f} s of variation, {measuring / training:.2%} of {training:,.0f} s of training"
    )


if __name__ == "__main__":
    main()
