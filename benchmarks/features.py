"""Every command and its Python counterpart, on a small and a large made-up dataset.

A command's time is its whole process. Python's is one call, in a process that has done its imports.
"""

import argparse
import io
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from benchmarks.timing import Failed, call_seconds, module, print_header, print_row, timed
from oodbench import export, predict, train
from oodbench.compute.hardware import tune_process
from oodbench.dsi import DSI
from oodbench.jobs import launch, read_sweep
from oodbench.reports import Report


class Input(NamedTuple):
    domains: int
    classes: int
    images_per_class: int
    file_size: tuple[int, int]
    format: str
    backbone: str
    image_size: int


INPUTS = {
    "small": Input(3, 4, 10, (96, 96), "png", "resnet18.tv_in1k", 64),
    "large": Input(6, 65, 3, (1600, 1200), "jpeg", "efficientnet_b0.ra_in1k", 224),
}
_CLIP = "open_clip:timm/vit_base_patch32_clip_224.openai"
_CLASSES = [f"kind {first}{second}" for first, second in product("abcdefghi", repeat=2)]
_METHODS = ["views", "blur", "grey", "fda", "adabn", "tent", "t3a", "ensemble", "diwa"]
_SWEEP = """
datasets = ["{images}"]
test_envs = [0]
selection = ["validation"]
n_hparams = 2
n_trials = 1
steps = 6
first_checkpoint = 5
max_test_images = 64
max_validation_images = 16
dataset_options.image_size = {input.image_size}
hparams = {{ backbone = "{input.backbone}", batch_size = 4, shared_head = true }}
"""


class Feature(NamedTuple):
    name: str
    command: list[str]
    call: Callable[[], object] | None = None


def write_images(root: Path, shape: Input) -> None:
    """Blurred noise, which compresses about as photos do. Bytes after the image's end make each file differ."""
    coarse = np.random.default_rng(0).integers(256, size=(shape.file_size[1] // 12, shape.file_size[0] // 12, 3))
    data = io.BytesIO()
    Image.fromarray(coarse.astype(np.uint8)).resize(shape.file_size).save(data, shape.format)
    for domain, label, number in product(range(shape.domains), range(shape.classes), range(shape.images_per_class)):
        path = root / f"domain{domain}/{_CLASSES[label]}/{number}.{shape.format}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.getvalue() + str(path).encode())


class Features:
    """Each part comes after those whose results it needs. Commands and calls have folders and caches of their own."""

    def __init__(self, root: Path, shape: Input) -> None:
        self.root, self.shape, self.images, self.file = root, shape, root / "images", root / "sweep.toml"
        write_images(self.images, shape)
        self.file.write_text(_SWEEP.format(images=self.images, input=shape))

    def _launch(self, name: str, folder: str = "main", **changes: Any) -> Feature:
        flags = ["--output_dir", self.root / folder, "--cache_dir", self.root / "cache"]
        flags += [part for setting in _settings(changes) for part in ("--set", setting)]
        folders = {"output_dir": str(self.root / f"{folder} by call"), "cache_dir": str(self.root / "cache by call")}
        command = module("oodbench.sweep", "launch", self.file, *flags)
        return Feature(name, command, lambda: _succeed(launch(read_sweep(self.file, **folders, **changes))))

    def _writing(self, name: str, program: Any, *flags: object) -> Feature:
        """A command with an output folder, and its `main`."""
        by_call = [*map(str, flags), "--output_dir", str(self.root / f"{name} by call")]
        command = module(program.__name__, *flags, "--output_dir", self.root / name)
        return Feature(name, command, lambda: _succeed(program.main(by_call) == 0))

    def sweeps(self) -> Iterator[Feature]:
        yield Feature("Dry run", [*self._launch("").command, "--dry_run"])
        yield self._launch("Launch, with an empty cache")
        yield self._launch("Launch, with nothing to do")
        yield Feature("Status", module("oodbench.sweep", "status", "--output_dir", self.root / "main"))
        data = ["--dataset", self.images, "--cache_dir", self.root / "cache", "--test_envs", 0, "--steps", 6]
        limits = {"first_checkpoint": 5, "max_test_images": 64, "max_validation_images": 16}
        data += [f"--set={own}" for own in _settings({**limits, "dataset_options.image_size": self.shape.image_size})]
        for tuning in ("full", "lp_ft", "lora"):
            hparams = {"backbone": self.shape.backbone, "batch_size": 4, "tuning": tuning}
            hparams |= {"probe_steps": 3} if tuning == "lp_ft" else {}
            yield self._writing(f"One run, `{tuning}`", train, *data, "--hparams", json.dumps(hparams))

    def frozen(self) -> Iterator[Feature]:
        head = {"tuning": "head", "data_augmentation": False}
        search = {"n_hparams": 8, "steps": 2001, "first_checkpoint": 0, "checkpoint_freq": 250}
        yield self._launch("Two probes, with no embeddings yet", "probes", hparams=head)
        yield self._launch("Eight probes of 2,001 steps", "search", hparams=head, **search)
        yield self._launch("The same, pruned", "pruned", hparams=head, **search, prune="halving")
        rows = (f"{path},{path.parts[-3]},{path.parts[-2]}\n" for path in sorted(self.images.glob("*/*/*")))
        (listing := self.root / "listed.csv").write_text("path,domain,label\n" + "".join(rows))
        yield self._launch("Two probes, from a CSV", "listed", hparams=head, datasets=[str(listing)])
        clip = {"backbone": _CLIP, "head_init": "zero_shot", **head}
        on_clip = partial(self._launch, folder="clip", hparams=clip, dataset_options={"image_size": 224})
        yield on_clip("`ZeroShot` and two probes on CLIP", algorithms=["ZeroShot", "ERM"])
        yield on_clip("Adding `wise_ft` to those", posthoc={"wise_ft": {"method": "wise_ft"}})

    def posthoc(self) -> Iterator[Feature]:
        for method in _METHODS:
            yield self._launch(f"Adding `{method}`", posthoc={method: {"method": method}})
        ddpm = {"denoiser": {"kind": "ddpm", "image_size": 32, "steps": 5}, "groups": "pooled", "threshold": 1.0}
        yield self._launch("Adding DSI, with a fit of 5 steps", dsi={"ddpm": ddpm})
        gated = ddpm | {"gate": "reconstruction", "gate_quantile": 0.5, "align": True, "align_images": 128}
        yield self._launch("Adding its gate and aligned heads", dsi={"gated": gated})

    def tables(self) -> Iterator[Feature]:
        report = partial(Report, self.root / "main")
        collect = partial(module, "oodbench.collect_results", "--input_dir", self.root / "main")
        yield Feature("Tables", collect(), lambda: report().render())
        flags = ["--metric", "macro_f1", "--baseline", "ERM"]
        yield Feature(
            "With a metric and a baseline", collect(*flags), lambda: report(metric=flags[1], baseline="ERM").render()
        )
        yield Feature("`--predictions`", collect("--predictions", self.root / "predictions.csv"))
        yield Feature("`--top_hparams`", collect("--top_hparams"))
        yield Feature("The HTML report", collect("--format", "html"), lambda: report().render("html"))

    def shipping(self) -> Iterator[Feature]:
        sweep, pictures = self.root / "main", self.images / "domain0"

        def predict_folder(name: str, variant: str | None) -> None:
            DSI.from_sweep(sweep, dsi=variant).predict_folder(pictures, self.root / f"{name} by call")

        flags = ["--input_dir", sweep, "--images", pictures]
        for name, variant in [("Predicting a domain", None), ("The same with DSI", "ddpm")]:
            feature = self._writing(name, predict, *flags, *(["--dsi", variant] if variant else []))
            yield feature._replace(call=partial(predict_folder, name, variant))
        yield self._writing("The same with `t3a`", predict, *flags, "--posthoc", "t3a")
        yield self._writing("Exporting", export, "--input_dir", sweep)

    def corruptions(self) -> Iterator[Feature]:
        noise = {"corruption": {"kind": "gaussian_noise", "severity": 3}}
        yield self._launch("Scoring a corrupted test domain", dataset_options=noise)


def _settings(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """As `--set` takes them."""
    for key, value in values.items():
        yield from (
            _settings(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}={json.dumps(value)}"]
        )


def _succeed(succeeded: bool) -> None:
    if not succeeded:
        raise Failed("a call failed; its command gives the reason")


def _timed_call(call: Callable[[], object]) -> str:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return f"{call_seconds(call):.2f} s"


def main() -> None:
    parts = ["sweeps", "frozen", "posthoc", "tables", "shipping", "corruptions"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    arguments = parser.parse_args()
    logging.disable()
    os.environ["TQDM_DISABLE"] = "1"
    tune_process()
    print_header("Input", "Work", "Command", "Python")
    for size in arguments.inputs:
        with tempfile.TemporaryDirectory() as scratch:
            features = Features(Path(scratch), INPUTS[size])
            for name, command, call in (feature for part in parts for feature in getattr(features, part)()):
                print_row(size, name, f"{timed(command).seconds:.1f} s", _timed_call(call) if call else "")


if __name__ == "__main__":
    main()
