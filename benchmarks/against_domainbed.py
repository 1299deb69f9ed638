"""Oodbench beside an unmodified DomainBed checkout, on the same data, model, batch and steps.

Times are whole processes, with evaluation. Oodbench starts with an empty image cache each time.
"""

import argparse
import json
import os
import tempfile
from itertools import dropwhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import get_model_weights

from benchmarks.timing import Failed, Timing, call_seconds, module, print_header, print_row, timed
from oodbench.compute.hardware import choose_hardware, tune_process
from oodbench.core import layout

PAPERS_ALGORITHMS = [
    *("ERM", "CORAL", "GroupDRO", "IRM", "Mixup", "SelfReg", "ANDMask"),
    *("SANDMask", "CAD", "CondCAD", "IB_ERM", "IB_IRM", "RSC", "SagNet"),
]
_SOURCES = 3
_DEFAULT_BATCH = 32


class Run(NamedTuple):
    timing: Timing
    last: dict[str, Any]
    """The last record, whose step time is the mean since the checkpoint before."""


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(arguments.domainbed), os.environ.get("PYTHONPATH")])),
            # DomainBed's launcher starts whichever `python` comes first.
            "PATH": os.pathsep.join([str(arguments.python.absolute().parent), os.environ["PATH"]]),
            "TORCH_HOME": str(scratch / "torch"),
        }

    def fresh(self) -> str:
        return tempfile.mkdtemp(dir=self.scratch)

    def timed(self, name: str, *arguments: object) -> Timing:
        command = module(name, *arguments)
        if name.startswith("domainbed."):
            command[0] = str(self.arguments.python)
        return timed(command, env=self.environment)

    def provide_weights(self, network: str) -> None:
        """DomainBed asks torchvision for the weights that timm holds as `tv_in1k`."""
        path = self.scratch / "torch/hub/checkpoints" / Path(get_model_weights(network).IMAGENET1K_V1.url).name
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(timm.create_model(f"{network}.tv_in1k", self.arguments.pretrained).state_dict(), path)

    def train(self, package: str, network: str, algorithm: str, *options: object, **hparams: object) -> Run:
        hparams |= {"resnet18": network == "resnet18", "resnet50_augmix": False, "freeze_bn": True}
        if algorithm == "SANDMask":
            hparams["tau"] = 0.5  # At DomainBed's default of 1 it does not train, and oodbench refuses it.
        if self.arguments.batch_size:
            hparams["batch_size"] = self.arguments.batch_size
        folder = self.fresh()
        data = ["--data_dir", self.arguments.data_dir, "--dataset", "PACS", "--test_envs", 0, "--output_dir", folder]
        work = ["--algorithm", algorithm, "--hparams", json.dumps(hparams), "--steps", self.arguments.steps]
        timing = self.timed(f"{package}.train", *data, *work, *options)
        return Run(timing, json.loads(Path(folder, layout.RESULTS).read_text().splitlines()[-1]))

    def run(self, network: str, algorithm: str, precisions: list[str]) -> None:
        self.provide_weights(network)
        try:
            theirs = self.train("domainbed.scripts", network, algorithm)
        except Failed as error:
            print_row(f"{algorithm}, {network}", f"failed: {str(error).splitlines()[-1]}")
            return
        for precision in precisions:
            options = ["--precision", precision, "--cache_dir", self.fresh()]
            ours = self.train("oodbench", network, algorithm, *options, pretrained=self.arguments.pretrained)
            used, step_time = ours.last["environment"]["precision"], ours.last["step_time"]
            flops = _training_flops(network) * _SOURCES * ours.last["hparams"]["batch_size"]
            share = f"{flops / step_time / _limit(used):.0%}" if algorithm == "ERM" else ""
            steps = f"{theirs.last['step_time'] / step_time:.1f}x"
            _compare(f"{algorithm}, {network}, {used}", theirs.timing, ours.timing, steps, share)

    def resnet18(self) -> None:
        self.run("resnet18", "ERM", self.arguments.precisions)

    def resnet50(self) -> None:
        self.run("resnet50", "ERM", self.arguments.precisions)

    def algorithms(self) -> None:
        for algorithm in self.arguments.algorithms:
            self.run("resnet18", algorithm, ["auto"])

    def sweep(self) -> None:
        flags = [
            "launch",
            "--data_dir",
            self.arguments.data_dir,
            "--datasets",
            "ColoredMNIST",
            "--algorithms",
            "ERM",
            "IRM",
        ]
        flags += ["--n_hparams", 1, "--n_trials", 1, "--steps", self.arguments.steps, "--single_test_envs"]
        flags += ["--command_launcher", "local", "--skip_confirmation", "--output_dir"]
        their_folder = self.fresh()
        theirs = self.timed("domainbed.scripts.sweep", *flags, their_folder)
        ours = self.timed("oodbench.sweep", *flags, self.fresh(), "--cache_dir", self.fresh())
        # Its launcher ignores exit codes.
        assert len(list(Path(their_folder).glob("*/done"))) == 6, theirs.output
        _compare("A ColoredMNIST sweep of 6 runs", theirs, ours)

    def collect(self) -> None:
        """DomainBed's own 40 sample runs, repeated as further draws and trials."""
        samples = sorted(self.arguments.domainbed.glob("domainbed/misc/test_sweep_data/*/results.jsonl"))
        runs = [[json.loads(line) for line in path.read_text().splitlines()] for path in samples]
        for count in (3000, 30_000):
            root = Path(self.fresh())
            for number in range(count):
                copy, records = divmod(number, len(runs))
                _write_run(root / f"run{number}", runs[records], draw=copy % 25, trial=copy // 25)
            ours = self.timed("oodbench.collect_results", "--input_dir", root)
            theirs = self.timed("domainbed.scripts.collect_results", "--input_dir", root)
            _compare(f"collect_results, {count:,} runs", theirs, ours)


def _write_run(folder: Path, records: list[dict], draw: int, trial: int) -> None:
    """With the 18 checkpoints of a full-length run."""
    args = records[0]["args"]
    args = args | {
        "hparams_seed": args["hparams_seed"] + 2 * draw,
        "trial_seed": args["trial_seed"] + 2 * trial,
        "steps": 5001,
    }
    steps = [*range(0, 5001, 300), 5000]
    folder.mkdir()
    lines = [json.dumps(records[at % len(records)] | {"args": args, "step": step}) for at, step in enumerate(steps)]
    (folder / layout.RESULTS).write_text("\n".join(lines) + "\n")
    (folder / layout.DONE).touch()


def _compare(work: str, theirs: Timing, ours: Timing, step_ratio: str = "", share: str = "") -> None:
    times = f"{theirs.seconds:.1f} s", f"{ours.seconds:.1f} s", f"{theirs.seconds / ours.seconds:.1f}x"
    memory = f"{theirs.gigabytes:.1f} / {ours.gigabytes:.1f} GB"
    print_row(work, *times, step_ratio, memory, share, " / ".join(_busy(run) for run in (theirs, ours) if run.gpu_load))


def _busy(run: Timing) -> str:
    """Over the whole process, and from when the GPU is first half busy."""
    working = list(dropwhile(lambda load: load < 50, run.gpu_load)) or run.gpu_load
    return f"{fmean(run.gpu_load):.0f}% ({fmean(working):.0f}%)"


def _training_flops(network: str) -> int:
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        timm.create_model(network).eval()(torch.empty(1, 3, 224, 224)).sum().backward()
    return counter.get_total_flops()


def _limit(precision: str) -> float:
    """Operations a second in a large matrix product, as a 1 x 1 convolution or directly, whichever is faster."""
    tune_process()
    hardware, dtype = choose_hardware(), torch.bfloat16 if precision == "bf16" else torch.float32
    size = 8192 if hardware.device.type == "cuda" else 4096
    matrix = torch.randn(size, size, dtype=dtype, device=hardware.device)
    pixels = matrix.view(-1, 16, 16, size).permute(0, 3, 1, 2)
    products = [lambda: F.linear(matrix, matrix), lambda: F.conv2d(pixels, matrix[:, :, None, None])]
    return 2 * size**3 / min(call_seconds(product, 4) for product in products)


def main() -> None:
    parts = ["resnet18", "resnet50", "algorithms", "sweep", "collect"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domainbed", type=Path, required=True, help="a checkout")
    parser.add_argument("--python", type=Path, required=True, help="DomainBed's own: 3.13 or older, with its libraries")
    parser.add_argument("--data_dir", type=Path, required=True, help="holds PACS/ and MNIST/raw/, whole or in part")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--algorithms", nargs="+", default=PAPERS_ALGORITHMS)
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--batch_size", type=int, help="per domain (default: each algorithm's own)")
    parser.add_argument("--precisions", nargs="+", default=["auto", "fp32"], help="oodbench's, for the ResNet parts")
    parser.add_argument("--random_weights", dest="pretrained", action="store_false", help="download no weights")
    arguments = parser.parse_args()
    # DomainBed's loader waits for ever if a domain's training split cannot fill a batch.
    for domain in arguments.data_dir.glob("PACS/*/"):
        if 0.8 * len(list(domain.glob("*/*"))) < (arguments.batch_size or _DEFAULT_BATCH):
            parser.error(f"{domain} has too few images for a batch; add some, or lower --batch_size")
    print_header("Work", "DomainBed", "oodbench", "Ratio", "Of a step", "Peak memory", "Share of the limit", "GPU busy")
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            getattr(Bench(arguments, Path(scratch)), part)()


if __name__ == "__main__":
    main()
