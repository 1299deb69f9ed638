"""The flags that `sweep launch` and `train` share. Each overrides the sweep file's key of the same name."""

import argparse
import tomllib
from typing import Any

from oodbench import cli
from oodbench.jobs.sweep_file import Sweep, merged


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data_dir", help="the folder that holds the datasets")
    add("--cache_dir", help="for decoded images (default: $OODBENCH_CACHE_DIR or ~/.cache/oodbench)")
    add("--test_envs", nargs="+", type=cli.domain, metavar="DOMAIN", help="held-out domains, by index or name")
    add("--hparams", type=cli.json_object, help="fixed hyperparameters, as a JSON object")
    add("--steps", type=int)
    add("--checkpoint_freq", type=int)
    add("--holdout_fraction", type=float)
    add("--precision", help="auto (bf16 where it is native), bf16 or fp32")
    add("--plugin", dest="plugins", action="extend", nargs="+", metavar="FILE.py", help="your algorithms or datasets")
    add("--skip_model_save", dest="keep_checkpoints", action="store_const", const="none", help="keep no checkpoint")
    add("--save_model_every_checkpoint", dest="keep_checkpoints", action="store_const", const="all", help="keep all")
    add("--set", action="append", type=_assignment, default=[], metavar="KEY=VALUE", help="any key of a sweep file")


def overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {key: value for key, value in vars(arguments).items() if key in Sweep.model_fields and value is not None}
    for assignment in arguments.set:
        values = merged(values, assignment)
    return values


def _assignment(text: str) -> dict[str, Any]:
    """`slurm.train.time=600` as nested tables. A value that is not TOML is text."""
    path, equals, written = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should look like KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = written
    for key in reversed(path.strip().split(".")):
        value = {key: value}
    return value
