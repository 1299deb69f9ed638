"""The size and CPU time of the HTML report of a full DomainBed sweep, on made-up records.

python benchmarks/report_size.py FOLDER [PICTURES]

It has 7 datasets, 14 algorithms, 3 trials and 20 draws, and is reported under 3 rules. PICTURES is any folder of
photographs, which stand in for every dataset's. The records are written to FOLDER unless it exists.
"""

import gc
import gzip
import hashlib
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from oodbench.core import layout
from oodbench.reports import Report
from oodbench.results.predictions import FILE_NAME, Predictions, PredictionSet, split_name
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Recipe, Row

DATASETS = {  # Domains, classes and checkpoints.
    "ColoredMNIST": (3, 2, 51),
    "RotatedMNIST": (6, 10, 51),
    "VLCS": (4, 5, 18),
    "PACS": (4, 7, 18),
    "OfficeHome": (4, 65, 18),
    "TerraIncognita": (4, 10, 18),
    "DomainNet": (6, 345, 6),
}
ALGORITHMS, TRIALS, DRAWS, IMAGES = 14, 3, 20, 2000
RULES = ["validation", "variation", "oracle"]
"""Leave-one-out would give the same page from four times the runs."""
random = np.random.default_rng(0)


def write_catalogue(root: Path, protocol: Protocol, n_classes: int, pictures: list[Path]) -> None:
    paths = [str(path.absolute()) for path in itertools.islice(itertools.cycle(pictures), IMAGES)]
    sums = [int.from_bytes(hashlib.sha256(Path(p).read_bytes()).digest()[:8], "little", signed=True) for p in paths]
    values: dict[str, Any] = {
        "classes": [f"class_name_{n}" for n in range(n_classes)],
        "groups": [],
        "domains": protocol.domains,
    }
    values |= {"paths": [paths] * len(protocol.domains), "checksums": [sums] * len(protocol.domains)}
    (root / layout.SWEEP).mkdir(parents=True, exist_ok=True)
    (root / layout.SWEEP / f"catalogue-{protocol.data}.json.gz").write_bytes(gzip.compress(json.dumps(values).encode()))


def write_predictions(folder: Path, target: int, steps: list[int], n_classes: int) -> None:
    stored, labels = PredictionSet(), random.integers(n_classes, size=IMAGES)
    logits = random.standard_normal((IMAGES, n_classes), np.float32) * 2
    logits[np.arange(IMAGES), labels] += 5
    predictions = Predictions.of(logits, labels, np.arange(IMAGES))
    for step in steps:
        stored.add(split_name(target, "in"), step, predictions)
    folder.mkdir()
    stored.write(folder)


def write_sweep(root: Path, pictures: list[Path]) -> None:
    for dataset, (n_domains, n_classes, n_checkpoints) in DATASETS.items():
        steps = [100 * number for number in range(n_checkpoints)]
        facts: dict[str, Any] = {
            "dataset": dataset,
            "data": dataset,
            "domains": [f"domain{n}" for n in range(n_domains)],
        }
        facts |= {"network": {"backbone": "resnet50"}, "steps": steps[-1] + 1, "checkpoint_freq": 100}
        protocol = Protocol(**facts, holdout_fraction=0.2)
        write_catalogue(root, protocol, n_classes, pictures)
        for number, target, trial in itertools.product(range(ALGORITHMS), range(n_domains), range(TRIALS)):
            algorithm = f"Algorithm{number}"
            row = Row(recipe=Recipe(protocol=protocol, algorithm=algorithm), label=algorithm, n_training=n_domains - 1)
            for draw in range(DRAWS):
                folder = root / f"{dataset}-{number}-{target}-{trial}-{draw}"
                if draw == 0:
                    write_predictions(first := folder, target, steps, n_classes)
                else:
                    folder.mkdir()
                    (folder / FILE_NAME).hardlink_to(first / FILE_NAME)
                drawn = (10 ** np.random.default_rng([trial, draw]).uniform(-5, -2, 6)).tolist()
                names = ["lr", "weight_decay", "batch_size", "dropout", "penalty_weight", "anneal_iters"]
                args = {"algorithm": algorithm, "test_envs": [target], "hparams_seed": draw, "trial_seed": trial}
                header = {"format_version": 2, "args": args, "hparams": dict(zip(names, drawn, strict=True))}
                header |= {"protocol": protocol.model_dump(), "row": row.model_dump()}
                keys = [f"env{env}_{part}_acc" for env in range(n_domains) for part in ("in", "out")]
                keys += ["loss", "nll", "penalty", "variation"]
                values = random.uniform(0.5, 0.9, (n_checkpoints, len(keys))).round(3).tolist()
                records = [dict(zip(keys, own, strict=True), step=s) for s, own in zip(steps, values, strict=True)]
                lines = map(json.dumps, [records[0] | header, *records[1:]])
                (folder / layout.RESULTS).write_text("\n".join(lines) + "\n")
                (folder / layout.DONE).touch()


if __name__ == "__main__":
    gc.disable()  # As collect_results does.
    root = Path(sys.argv[1])
    if not root.exists():
        write_sweep(root, sorted(Path(sys.argv[2]).rglob("*.jpg")))
    start = time.process_time()
    report = Report(root, RULES)
    report.render("text")
    tabled = time.process_time()
    page = report.render("html")
    print(f"{len(report.collection.runs):,} runs; text tables {tabled - start:.0f} s;", end=" ")
    print(f"the page {time.process_time() - tabled:.0f} s more, {len(page.encode()) / 1e6:.1f} MB")
    print(f"Cells left out: {'The page is full' in page}; pictures: {page.count('image/webp'):,}")
    (root / "report.html").write_text(page)
