"""The flags that name one cell's model, which `predict` and `export` share."""

import argparse
from pathlib import Path

from oodbench import cli
from oodbench.core.errors import UserError
from oodbench.core.plugins import load_plugins
from oodbench.results.choosing import Choice, Query, choose


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input_dir", type=Path, required=True, help="a sweep's or a run's folder")
    add("--posthoc", "--dsi", metavar="VARIANT", help="one of the sweep's post-hoc or DSI variants")
    add("--selection", metavar="RULE", help="default: validation, or validation_domain where the sweep has only that")
    add("--dataset", help="this and the next four are needed where the sweep has several")
    add("--algorithm")
    add("--row", metavar="LABEL")
    add("--test_domain", "--test_env", "--test_envs", type=cli.domain, help="the domain that the model held out")
    add("--train_domain", "--train_env", "--train_envs", type=cli.domain, help="a single-source model's domain")
    add("--trial_seed", type=int, default=0)
    add("--plugin", action="extend", nargs="+", default=[], metavar="FILE.py", help="for a class or rule of your own")


def chosen(arguments: argparse.Namespace) -> Choice:
    """It also refuses an --output_dir that holds anything."""
    if arguments.output_dir and arguments.output_dir.exists() and any(arguments.output_dir.iterdir()):
        raise UserError(f"{arguments.output_dir} is not empty; choose a new --output_dir")
    load_plugins(arguments.plugin)
    return choose(arguments.input_dir, Query._make(getattr(arguments, name) for name in Query._fields))
