"""The time that collect_results takes over 3,024 made-up runs of PACS's size, with 18 checkpoints each.

The runs share a few files of predictions through hard links, so the folder is small and reads come from memory.
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import module, print_header, print_row, timed
from oodbench.core import layout
from oodbench.results.predictions import FILE_NAME, Predictions, PredictionSet, split_name
from oodbench.results.protocol import Protocol
from oodbench.results.recipes import Recipe, Row, RuleSettings

SIZES, N_CLASSES, STEPS = (2048, 2344, 1670, 3929), 7, [*range(0, 5000, 300), 5000]
PROTOCOL = Protocol(
    dataset="PACS",
    data="made up",
    domains=list("ACPS"),
    network={"backbone": "resnet50.tv_in1k"},
    steps=5001,
    checkpoint_freq=300,
    holdout_fraction=0.2,
)


def write_predictions(folder: Path, target: int, random: np.random.Generator) -> None:
    stored = PredictionSet()
    for env, part in [*((env, "out") for env in range(len(SIZES))), (target, "in")]:
        n = int(SIZES[env] * (0.2 if part == "out" else 0.8))
        labels = random.choice(N_CLASSES, n, p=np.arange(1, 8) / 28)
        for step in STEPS:
            logits = random.normal(size=(n, N_CLASSES)) + 2.5 * np.eye(N_CLASSES)[labels]
            stored.add(split_name(env, part), step, Predictions.of(2 * logits, labels, np.arange(n)))
    stored.write(folder)


def write_sweep(root: Path, metric: str, n_algorithms: int) -> None:
    random = np.random.default_rng(0)
    for target in range(len(SIZES)):
        write_predictions(root / f"shared{target}", target, random)
    for number, target, trial, draw in itertools.product(range(n_algorithms), range(len(SIZES)), range(3), range(18)):
        name, folder = f"Algorithm{number}", root / f"{number}-{target}-{trial}-{draw}"
        recipe = Recipe(protocol=PROTOCOL, algorithm=name)
        row = Row(label=name, n_training=3, recipe=recipe, rule_settings=RuleSettings(metric=metric))
        args = {"dataset": "PACS", "algorithm": name, "test_envs": [target], "trial_seed": trial, "hparams_seed": draw}
        header = {"args": args | {"output_dir": folder.name}, "hparams": {"lr": 1e-5 * (1 + draw), "batch_size": 32}}
        header |= {"format_version": layout.FORMAT_VERSION, "protocol": PROTOCOL.model_dump()}
        keys = [f"env{env}_{part}_acc" for env in range(len(SIZES)) for part in ("in", "out")]
        lines = (header | {"step": step} | dict(zip(keys, random.random(len(keys)), strict=True)) for step in STEPS)
        folder.mkdir()
        (folder / layout.RESULTS).write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / row.file_name).write_text(row.model_dump_json())
        (folder / layout.DONE).touch()
        os.link(root / f"shared{target}" / FILE_NAME, folder / FILE_NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--domainbed", type=Path, help="a checkout, whose collect_results is timed on the same runs")
    parser.add_argument("--algorithms", type=int, default=14, help="each has 216 runs")
    arguments = parser.parse_args()
    print_header("Selected by", "Shown", "Seconds")
    for chooser, shown in [("accuracy", ["accuracy", "macro_f1", "auroc"]), ("balanced_accuracy", []), ("nll", [])]:
        with tempfile.TemporaryDirectory() as folder:
            write_sweep(Path(folder), chooser, arguments.algorithms)
            for flags in [[], *(["--metric", name] for name in shown)]:
                timing = timed(module("oodbench.collect_results", "--input_dir", folder, *flags))
                print_row(f"`{chooser}`", f"`{' '.join(flags)}`" if flags else "The default", f"{timing.seconds:.1f}")
            if arguments.domainbed and chooser == "accuracy":
                command = module("domainbed.scripts.collect_results", "--input_dir", folder)
                print_row("`accuracy`", "DomainBed's script", f"{timed(command, cwd=arguments.domainbed).seconds:.1f}")


if __name__ == "__main__":
    main()
