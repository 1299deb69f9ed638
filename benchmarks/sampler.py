"""DSI's default settings against the authors' procedure, with the models of a finished cdsprites_ddpm sweep.

The authors transfer every image at every level on a 250-step DDIM grid, and only then run the cascade.
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.timing import print_header, print_row
from oodbench.compute.machine import default_cache_dir
from oodbench.datasets import open_dataset
from oodbench.datasets.base import DatasetRef
from oodbench.datasets.trial import TrialData
from oodbench.diffusion.sampling import Translator
from oodbench.diffusion.settings import Sampler
from oodbench.dsi import DSI
from oodbench.dsi.cascade import cascade
from oodbench.dsi.settings import Cascade
from oodbench.jobs import read_sweep
from oodbench.training.batches import as_floats

SETTINGS = {
    "default": Cascade(),
    # The classifier is mostly confident, so the default moves few images. This one rests on the transfers alone.
    "k = 1, transfers only": Cascade(start_times=[0.4], threshold=1.0, members=["sources"]),
}
REFERENCE = Sampler(solver="ddim", steps=250)


def one_trial(input_dir: Path, trial_seed: int, n_images: int) -> dict[str, list[float]]:
    """For each setting: our calls per image and accuracy, then the authors'."""
    sweep = read_sweep("cdsprites_ddpm")
    dataset = open_dataset(
        DatasetRef(name=sweep.datasets[0], cache_dir=str(default_cache_dir()), options=sweep.dataset_options)
    )
    data, env = (
        TrialData(dataset, dataset.load(trial_seed), trial_seed, sweep.holdout_fraction),
        dataset.domain_index("test"),
    )
    indices = data.split(env).inside[:n_images]
    images, labels = (
        as_floats(torch.from_numpy(data.images(env)[indices]), torch.device("cpu")),
        torch.from_numpy(data.labels(env)[indices]),
    )
    fitted = DSI.from_sweep(input_dir, dsi="ddpm", trial_seed=trial_seed)
    (translator,) = fitted.translators.values()
    assert isinstance(translator, Translator)

    calls: Counter[str] = Counter()
    predict = translator.denoiser.predict

    def counted(noisy: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
        calls.update(images=len(noisy))
        return predict(noisy, timesteps)

    translator.denoiser.predict = counted  # type: ignore[method-assign]

    def calls_per_image() -> float:
        return calls.pop("images", 0) / len(images)

    reference_logits, reference_calls = {}, {}
    for time in Cascade().start_times:
        reference_logits[time] = fitted.classifier(replace(translator, sampler=REFERENCE)(images, time)).cpu()
        reference_calls[time] = calls_per_image()

    def accuracy(logits: Tensor) -> float:
        return 100 * (logits.argmax(dim=1) == labels).float().mean().item()

    figures = {}
    for name, setting in SETTINGS.items():
        ours = DSI(fitted.classifier, [replace(translator, sampler=Sampler())], **setting.model_dump())(images)
        theirs = cascade(fitted.classifier(images).cpu(), partial(_look_up, reference_logits), setting, ["pooled"])
        their_calls = sum(reference_calls[time] for time in setting.start_times)
        figures[name] = [calls_per_image(), accuracy(ours.logits), their_calls, accuracy(theirs.logits)]
    return figures


def _look_up(logits: dict[float, Tensor], time: float, _source: int, rows: Tensor) -> Tensor:
    return logits[time][rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_dir", type=Path, default=Path("results/cdsprites_ddpm"))
    parser.add_argument("--images", type=int, default=192)
    arguments = parser.parse_args()
    trials = [one_trial(arguments.input_dir, trial_seed, arguments.images) for trial_seed in range(3)]
    print_header("Setting", "Calls per image", "The authors'", "Ratio", "Accuracy, mean ± std", "The authors'")
    for name in SETTINGS:
        figures = np.array([trial[name] for trial in trials])
        (calls, accuracy, their_calls, their_accuracy), spread = figures.mean(axis=0), figures.std(axis=0)
        accuracies = f"{accuracy:.1f} ± {spread[1]:.1f}", f"{their_accuracy:.1f} ± {spread[3]:.1f}"
        print_row(name, f"{calls:.2f}", f"{their_calls:.0f}", f"{their_calls / calls:.0f}x", *accuracies)


if __name__ == "__main__":
    main()
