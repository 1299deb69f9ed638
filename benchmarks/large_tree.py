"""Time to the first training step on a made-up tree of ImageNet's size: 1.28 million files in 1,000 classes."""

import argparse
import io
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.timing import module

CLASSES, TRAINING_IMAGES, TEST_IMAGES = 1000, 1281, 51
_PROBE = """
import os, resource
from oodbench.algorithms import ALGORITHMS
from oodbench.algorithms.erm import ERM

@ALGORITHMS.register
class FirstStep(ERM):
    def objective(self, batch):
        print("first step", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, flush=True)
        os._exit(0)
"""


def make_tree(root: Path) -> None:
    """Small real JPEGs. A class's files are hard links to one, which spares the disk and no other work."""
    random = np.random.default_rng(0)
    for folder, count in [("imagenet/train", TRAINING_IMAGES), ("imagenet-sketch", TEST_IMAGES)]:
        for label in range(CLASSES):
            class_folder = root / folder / f"n{label:08}"
            class_folder.mkdir(parents=True)
            data = io.BytesIO()
            Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(data, "JPEG")
            (first := class_folder / f"n{label:08}_0.JPEG").write_bytes(data.getvalue())
            for number in range(1, count):
                os.link(first, f"{class_folder}/n{label:08}_{number}.JPEG")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scratch", type=Path, required=True, help="kept, so that a second run skips the tree and index"
    )
    scratch = parser.parse_args().scratch
    if not (scratch / "data").exists():
        make_tree(scratch / "data")
    (scratch / "probe.py").write_text(_PROBE)
    flags = ["--dataset", "ImageNetSketch", "--data_dir", scratch / "data", "--cache_dir", scratch / "cache"]
    flags += ["--plugin", scratch / "probe.py", "--algorithm", "FirstStep", "--output_dir", scratch / "run"]
    for attempt in ("as found", "indexed"):
        started = time.perf_counter()
        output = subprocess.run(module("oodbench.train", *flags), stdout=subprocess.PIPE, text=True, check=True).stdout
        peak = int(output.split("first step")[1]) / 1e9
        print(f"{attempt}: first step after {time.perf_counter() - started:.1f} s, peak memory {peak:.2f} GB")
    print(f"on {psutil.cpu_count()} cores")


if __name__ == "__main__":
    main()
