"""Time and memory to plan a sweep on a made-up CSV file of 450,000 images in 300 domains."""

import argparse
import io
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.timing import module

DOMAINS, CLASSES, IMAGES_PER_SUBJECT, TEST_DOMAINS = 300, 20, 5, 30
_SWEEP = """
datasets = ["{scratch}/images.csv"]
split = "fixed"
test_envs = {test_envs}
hparams = {{ backbone = "resnet18.tv_in1k", pretrained = false, freeze_bn = false }}
cache_dir = "{scratch}/cache"
output_dir = "{scratch}/out"
"""


def make_files(scratch: Path, n_rows: int) -> None:
    """Tiny JPEGs in domains of very unequal size. A subject's are hard links, which spares the disk and no work."""
    random = np.random.default_rng(0)
    weights = random.lognormal(0, 1.5, DOMAINS)
    n_subjects = n_rows // IMAGES_PER_SUBJECT
    domains = [*range(DOMAINS), *random.choice(DOMAINS, n_subjects - DOMAINS, p=weights / weights.sum())]
    lines = ["path,domain,label,patient_id\n"]
    for subject, domain in enumerate(domains):
        (scratch / f"camera{domain}").mkdir(parents=True, exist_ok=True)
        data = io.BytesIO()
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(data, "JPEG")
        paths = [f"camera{domain}/{subject}_{number}.jpg" for number in range(IMAGES_PER_SUBJECT)]
        (scratch / paths[0]).write_bytes(data.getvalue())
        for path in paths[1:]:
            os.link(scratch / paths[0], scratch / path)
        label = random.integers(CLASSES)
        lines += [f"{path},camera{domain},class{label},p{subject}\n" for path in paths]
    (scratch / "images.csv").write_text("".join(lines))


def measure(name: str, *flags: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen(module("oodbench.sweep", "launch", *flags), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the {name} failed")
    seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{name}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, peak memory {usage.ru_maxrss * 1024 / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, required=True, help="kept, so that a second run makes no files")
    parser.add_argument("--rows", type=int, default=450_000)
    arguments = parser.parse_args()
    scratch = arguments.scratch.absolute() / f"{arguments.rows}-rows"
    if not (scratch / "images.csv").exists():
        make_files(scratch, arguments.rows)
    for folder in ("cache", "out"):
        shutil.rmtree(scratch / folder, ignore_errors=True)
    sweep = scratch / "sweep.toml"
    sweep.write_text(_SWEEP.format(scratch=scratch, test_envs=[f"camera{env}" for env in range(TEST_DOMAINS)]))
    measure("dry run", sweep, "--dry_run")
    for name in ("first launch", "later launch"):
        measure(name, sweep, "--command_launcher", "dummy")
    print(f"on {psutil.cpu_count()} cores")


if __name__ == "__main__":
    main()
