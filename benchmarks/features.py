"""Every command and its Python counterpart, on a small and a large made-up dataset.

A command's time is its whole process. Python's is one call, in a process that has done its imports.
"""

import argparse
import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.timing import call_seconds, module, print_header, print_row, timed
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
    "small": Input(3, 4, 10, (96, 96), "png", "mobilenetv3_small_100", 64),
    "large": Input(6, 65, 5, (1600, 1200), "jpeg", "efficientnet_b0", 224),
}
_SWEEP = """
datasets = ["{images}"]
test_envs = [0]
selection = ["validation", "variation"]
n_hparams = 1
n_trials = 1
steps = 6
first_checkpoint = 5
max_test_images = 64
dataset_options.image_size = {input.image_size}
hparams = {{ backbone = "{input.backbone}", pretrained = false, freeze_bn = false, batch_size = 8 }}
dsi.ddpm = {{ denoiser = {{ kind = "ddpm", image_size = 32, steps = 5 }}, threshold = 1.0 }}
"""


def write_images(root: Path, shape: Input) -> None:
    """Blurred noise, which compresses about as photos do. Bytes after the image's end make each file differ."""
    coarse = np.random.default_rng(0).integers(256, size=(shape.file_size[1] // 12, shape.file_size[0] // 12, 3))
    data = io.BytesIO()
    Image.fromarray(coarse.astype(np.uint8)).resize(shape.file_size).save(data, shape.format)
    for domain, label, number in product(range(shape.domains), range(shape.classes), range(shape.images_per_class)):
        path = root / f"domain{domain}/class{label}/{number}.{shape.format}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.getvalue() + str(path).encode())


def features(root: Path, shape: Input) -> Iterator[tuple[str, list[str], Callable[[], object] | None]]:
    """Names, commands and calls, in an order in which each finds what it needs."""
    images, file = root / "images", root / "sweep.toml"
    write_images(images, shape)
    file.write_text(_SWEEP.format(images=images, input=shape))
    results, sweep_flags = root / "results", [file, "--output_dir", root / "results", "--cache_dir", root / "cache"]
    sweep = read_sweep(file, output_dir=str(root / "results_by_call"), cache_dir=str(root / "cache_by_call"))
    for name in ("Dry run, with a new backbone", "Dry run, again"):
        yield name, module("oodbench.sweep", "launch", *sweep_flags, "--dry_run"), None
    for name in ("Launch, with an empty cache", "Launch, with nothing to do"):
        yield name, module("oodbench.sweep", "launch", *sweep_flags), lambda: launch(sweep)
    yield "Status", module("oodbench.sweep", "status", *sweep_flags), None

    hparams = f'{{"backbone": "{shape.backbone}", "pretrained": false, "freeze_bn": false, "batch_size": 8}}'
    size = f"dataset_options.image_size={shape.image_size}"
    data = ["--dataset", images, "--cache_dir", root / "cache", "--set", size]
    run_flags = [*data, "--test_envs", 0, "--steps", 6, "--hparams", hparams, "--output_dir", root / "run"]
    yield "One run, with a full cache", module("oodbench.train", *run_flags), None

    collect = ["oodbench.collect_results", "--input_dir", str(results)]
    yield "Tables", module(*collect), lambda: Report(results).tables()
    yield "HTML report with figures", module(*collect, "--format", "html"), None

    pictures = images / "domain0"

    def predict(variant: str | None, transfers_dir: Path) -> None:
        DSI.from_sweep(results, dsi=variant).predict_folder(pictures, transfers_dir)

    for name, variant in [("Predicting a domain", None), ("The same with DSI", "ddpm")]:
        flags = ["--input_dir", results, "--images", pictures, "--output_dir", root / name]
        command = module("oodbench.predict", *flags, *(["--dsi", variant] if variant else []))
        yield name, command, partial(predict, variant, root / f"{name} by call")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.disable()
    os.environ["TQDM_DISABLE"] = "1"
    rows: dict[str, list[str]] = {}
    for shape in INPUTS.values():
        with tempfile.TemporaryDirectory() as scratch:
            for name, command, call in features(Path(scratch), shape):
                cells = [f"{timed(command).seconds:.2f} s", f"{call_seconds(call):.2f} s" if call else ""]
                rows.setdefault(name, []).extend(cells)
    print_header("Work", *(f"{size.title()}, {way}" for size in INPUTS for way in ("command", "Python")))
    for name, cells in rows.items():
        print_row(name, *cells)


if __name__ == "__main__":
    main()
