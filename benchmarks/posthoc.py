"""The time of T3A's whole grid, and the memory of a soup, with ResNet-50 on one CPU thread.

    python -m benchmarks.posthoc t3a --authors PATH    # a checkout of github.com/matsuolab/T3A
    python -m benchmarks.posthoc soup

Weights and images are random: neither figure depends on accuracy.
"""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import psutil
import torch

from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.posthoc import METHODS, Images, Source
from oodbench.posthoc.passes import infer
from oodbench.posthoc.t3a import T3A, adjusted
from oodbench.results.posthoc import Member
from oodbench.training.models import Blueprint, Classifier, save_model

GRID = (1, 5, 20, 50, 100, -1)
HPARAMS = {name: hparam.default for name, hparam in PHOTO_HPARAMS.items()} | {"pretrained": False}


def save_runs(root: Path, count: int, side: int) -> list[Member]:
    blueprint = Blueprint("ERM", HPARAMS, list("abcdefg"), 3, 3, side, "auto")
    members, algorithm = [Member(str(number), 0) for number in range(count)], blueprint.build()
    for member in members:
        save_model(member.checkpoint(root), blueprint, algorithm)
    return members


def pictures(count: int, side: int) -> Images:
    return Images(
        "", np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8), np.arange(count)
    )


def core_seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


@torch.no_grad()
def time_t3a(root: Path, authors: Path, n_images: int, n_classes: int) -> None:
    """Both sides get stored features, as the authors' script gives its loop."""
    sys.path.insert(0, str(authors))
    sys.modules["domainbed.networks"] = ModuleType("networks")  # It needs an old timm, and the loop does not need it.
    their_t3a = importlib.import_module("domainbed.adapt_algorithms").T3A

    model, batch = Classifier(save_runs(root, 1, 224)[0].checkpoint(root)), pictures(64, 224)
    plain = core_seconds(lambda: infer(model, batch), repeats=2) * n_images / len(batch)
    head = model.algorithm.classifier = torch.nn.Linear(2048, n_classes)
    features = torch.randn(n_images, 2048)

    def ours() -> list[torch.Tensor]:
        rows = torch.cat([head.weight, features])
        logits = head(rows)
        return [adjusted(rows, logits, T3A.Setting(filter_k=k)) for k in GRID]

    def theirs() -> list[torch.Tensor]:
        loops = (their_t3a(None, n_classes, 3, {"filter_K": k, "cached_loader": True}, model.algorithm) for k in GRID)
        return [torch.cat([loop(own, adapt=True) for own in features.split(32)]) for loop in loops]

    # At -1 the authors' loop drops supports that it means to keep.
    torch.testing.assert_close(ours()[:-1], theirs()[:-1], atol=1e-3, rtol=0)
    grid, their_grid = core_seconds(ours), core_seconds(theirs)
    print(f"{n_images} images, {n_classes} classes; a plain evaluation takes {plain:.1f} s, scaled from one batch")
    print(f"Six settings: {grid:.3f} s against the authors' {their_grid:.3f} s, {their_grid / grid:.1f} times as fast")
    print(f"With the pass that makes the features: {(plain + grid) / plain:.3f} plain evaluations")


def measure_soup(root: Path, count: int, soup: str) -> None:
    """The images are tiny, so that the peak is the weights' and not the feature maps'."""
    members, images = [Member(str(number), 0) for number in range(count)], pictures(2, 32)
    method = METHODS["diwa"](root, members, {"soup": soup})
    (setting,) = method.settings(method.options)
    importlib.import_module("timm")
    before = psutil.Process().memory_info().rss
    method.plain_logits(images)
    size = sum(weight.nbytes for weight in method.model.algorithm.weights().values())
    alone = networks_at_the_peak(before, size)
    scores = iter(np.random.default_rng(0).random(count))
    source = Source([], [], lambda logits_of: (logits_of(images), next(scores))[1], members.index)
    method.fits[setting.model_dump_json()] = method.fit(setting, source)
    method.logits(images, setting)
    print(f"In networks of {size / 2**20:.0f} MiB, loading and running one peaks at {alone:.1f}", end=", ")
    print(f"and a {soup} soup of {count} beside it at {networks_at_the_peak(before, size):.1f}")


def networks_at_the_peak(before: int, size: int) -> float:
    """By Linux's own figure, since that of getrusage includes the parent's peak."""
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return (1024 * kibibytes - before) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["t3a", "soup"])
    parser.add_argument("--authors", type=Path)
    parser.add_argument("--images", type=int, default=1639, help="default: the scored part of PACS's art")
    parser.add_argument("--classes", type=int, default=7)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.measure:
        return measure_soup(Path(arguments.measure[0]), arguments.runs, arguments.measure[1])
    if arguments.what == "t3a" and not arguments.authors:
        parser.error("t3a needs --authors")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "t3a":
            return time_t3a(Path(folder), arguments.authors, arguments.images, arguments.classes)
        save_runs(Path(folder), arguments.runs, 32)
        for soup in ("uniform", "restricted"):  # Each in a new process, as a peak cannot be reset.
            subprocess.run([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--measure", folder, soup], check=True)


if __name__ == "__main__":
    main()
