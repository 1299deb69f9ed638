"""A whole sweep on a frozen backbone from an empty cache, beside an estimate of the same sweep without the cache.

python -m benchmarks.frozen --data_dir DATA

Other flags, such as --n_hparams 2, go to the sweep.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import call_seconds, module, print_header, print_row, timed
from oodbench.compute import machine
from oodbench.compute.hardware import tune_process
from oodbench.jobs.graph import Job, Plan, Runtime
from oodbench.jobs.stages.base import Work
from oodbench.jobs.stages.train import TRAIN
from oodbench.results.predictions import read_predictions
from oodbench.results.records import read_run
from oodbench.training.evaluation import score
from oodbench.training.models import Blueprint
from oodbench.training.runner import Runner
from oodbench.training.sampling import TrainingBatches

SWEEP = Path(__file__).parents[1] / "sweeps" / "pacs_probe.toml"
_SCORED_IMAGES = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--output_dir", type=Path, help="a new folder, to keep the records for benchmarks.halving")
    parser.add_argument("--uncached_runs", type=int, default=3, help="how many to time")
    parser.add_argument("--uncached_steps", type=int, default=10, help="of each")
    arguments, sweep_flags = parser.parse_known_args()
    if arguments.output_dir and arguments.output_dir.exists():
        parser.error("--output_dir exists, and finished runs in it would not be timed")
    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output_dir or Path(scratch, "sweep")
        flags = ["--data_dir", arguments.data_dir, "--cache_dir", f"{scratch}/cache"]
        cached = timed(module("oodbench.sweep", "launch", SWEEP, *flags, "--output_dir", output, *sweep_flags))
        runs = [job for job in Plan.load(output).jobs if job.stage == "train"]
        stored = [
            sum(path.stat().st_size for path in folder.rglob("*.*")) for folder in (output, Path(scratch, "cache"))
        ]
        print_header("Runs", "Minutes", "Peak memory", "Results", "Cache")
        print_row(
            len(runs),
            f"{cached.seconds / 60:.1f}",
            f"{cached.gigabytes:.1f} GB",
            *(f"{n / 1e6:.0f} MB" for n in stored),
        )

        tune_process()
        torch.set_num_threads(1)
        sampled = runs[:: max(1, len(runs) // arguments.uncached_runs) + 1][: arguments.uncached_runs]
        rates = [uncached_rates(job, arguments.uncached_steps) for job in sampled]
        training, scoring = (statistics.mean(rate) for rate in zip(*rates, strict=True))
        seconds = sum(training * trained_images(job) + scoring * scored_images(output / job.key) for job in runs)
    # The local launcher gives each core a run of its own, as it did above.
    seconds /= machine.available_cores()
    print()
    print_header("Uncached: a training image", "A scored image", "The sweep, extrapolated", "Ratio")
    print_row(
        f"{training * 1e3:.1f} ms",
        f"{scoring * 1e3:.1f} ms",
        f"{seconds / 3600:.1f} hours",
        f"{seconds / cached.seconds:.0f}x",
    )


def trained_images(job: Job) -> int:
    return int(job.spec["protocol"]["steps"] * job.spec["hparams"]["batch_size"] * len(job.spec["train_envs"]))


def scored_images(folder: Path) -> int:
    predictions = read_predictions(folder)
    return sum(
        len(predictions.get(key.removesuffix("_acc"), checkpoint.step))
        for checkpoint in read_run(folder).checkpoints
        for key in checkpoint.values
        if key.endswith("_acc")
    )


def uncached_rates(job: Job, steps: int) -> tuple[float, float]:
    """One core's seconds for a training image and for a scored one, once the network is warm and the images decoded."""
    spec, data = TRAIN.Spec.parse(job.spec), Work(job, Path(), Path(), Runtime([], 0)).data
    shape = len(spec.train_envs), data.dataset.channels, data.dataset.image_size
    blueprint = Blueprint(spec.algorithm, spec.hparams, data.contents.classes, *shape, spec.protocol.precision)
    runner = Runner(blueprint.build(spec.protocol.steps))
    batches = TrainingBatches(data, spec, blueprint.hardware().device).over(range(steps + 1))
    runner.step(first := next(batches))
    training = call_seconds(lambda: [runner.step(batch) for batch in batches]) / (steps * len(first.y))
    target = spec.test_envs[0]
    indices = data.test_split(target).inside[:_SCORED_IMAGES]
    return training, call_seconds(lambda: score(runner, data, target, indices), calls=2) / len(indices)


if __name__ == "__main__":
    main()
