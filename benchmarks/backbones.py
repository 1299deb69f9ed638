"""Training, evaluating and embedding with other backbones, against a plain fp32 loop around the same network."""

import argparse
from collections.abc import Callable

import numpy as np
import timm
import torch
import torch.nn.functional as F

from benchmarks.timing import call_seconds, print_header, print_row
from oodbench.algorithms import Algorithm, Batch
from oodbench.compute.hardware import tune_process
from oodbench.datasets.shared_hparams import PHOTO_HPARAMS
from oodbench.networks.featurizer import batch_norms
from oodbench.networks.weights import needs_quick_gelu
from oodbench.training.models import Blueprint
from oodbench.training.runner import Runner

BACKBONES = [
    "efficientnet_b0",
    "mobilenetv3_large_100",
    "regnety_016",
    "densenet121",
    "convnext_nano",
    "vit_small_patch16_224",
]
EMBEDDERS = ["resnet18.tv_in1k", "vit_base_patch32_clip_224.openai"]
_EMBEDDED = 64
_CLASSES, _DOMAINS, _SIDE = 65, 5, 224
Loops = tuple[Callable[[], object], Callable[[], object]]


def plain_loops(name: str, batch: Batch) -> Loops:
    network = timm.create_model(name, num_classes=_CLASSES).to(batch.x.device)
    for norm in batch_norms(network):
        norm.eval()
    optimizer = torch.optim.Adam(network.parameters(), 5e-5)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(network(batch.x), batch.y).backward()
        optimizer.step()

    return step, torch.no_grad()(lambda: network(batch.x))


def our_algorithm(name: str, tuning: str) -> Algorithm:
    hparams = {key: hparam.default for key, hparam in PHOTO_HPARAMS.items()}
    hparams |= {"backbone": name, "pretrained": False, "tuning": tuning}
    return Blueprint("ERM", hparams, [""] * _CLASSES, _DOMAINS, 3, _SIDE, "auto").build()


def our_loops(name: str, batch: Batch) -> Loops:
    runner = Runner(our_algorithm(name, "full"))
    return lambda: runner.step(batch), lambda: runner.infer(batch.x)


def rates(loops: Loops, batch: Batch) -> list[float]:
    """Images a second, in the best call. A GPU's fourth is the first that is only replayed."""
    return [len(batch.x) / call_seconds(loop, 8 if batch.x.is_cuda else 2) for loop in loops]


def compare_embedding(names: list[str], device: str) -> None:
    images = torch.rand(_EMBEDDED, 3, _SIDE, _SIDE, device=device)

    def rate(embed: Callable[[torch.Tensor], object]) -> float:
        return len(images) / call_seconds(torch.no_grad()(lambda: embed(images)), 3)

    def plain_network(name: str) -> torch.nn.Module:
        activation = {"act_layer": "quick_gelu"} if needs_quick_gelu(name) else {}
        return timm.create_model(name, num_classes=0, **activation).to(device).eval()

    plain = [rate(plain_network(name)) for name in names]
    tune_process()
    print_header("Images a second", "Plain", "oodbench", "Ratio")
    for name, theirs in zip(names, plain, strict=True):
        ours = rate(our_algorithm(name, "head").featurizer.embed)
        print_row(f"`{name}`", f"{theirs:,.1f}", f"{ours:,.1f}", f"{ours / theirs:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "backbones",
        nargs="*",
    )
    parser.add_argument("--embedding", action="store_true", help="time a frozen backbone instead")
    arguments = parser.parse_args()
    names = arguments.backbones or (EMBEDDERS if arguments.embedding else BACKBONES)
    device, size = ("cuda", 32 * _DOMAINS) if torch.cuda.is_available() else ("cpu", 4 * _DOMAINS)
    if arguments.embedding:
        compare_embedding(names, device)
        return
    images, labels = torch.rand(size, 3, _SIDE, _SIDE, device=device), torch.randint(_CLASSES, (size,), device=device)
    batch = Batch(images, labels, _DOMAINS, np.random.default_rng(0))
    # The plain loops go first, because tuning the process cannot be undone.
    plain = [rates(plain_loops(name, batch), batch) for name in names]
    tune_process()
    print_header("Images a second", "Training, plain", "oodbench", "Ratio", "Evaluation, plain", "oodbench", "Ratio")
    for name, theirs in zip(names, plain, strict=True):
        pairs = zip(theirs, rates(our_loops(name, batch), batch), strict=True)
        print_row(f"`{name}`", *(cell for a, b in pairs for cell in (f"{a:,.0f}", f"{b:,.0f}", f"{b / a:.1f}x")))


if __name__ == "__main__":
    main()
