"""Classify your own pictures with a sweep's selected model, with or without DSI."""

import sys
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.core.errors import UserError
from oodbench.core.files import write_text
from oodbench.core.plugins import load_plugins
from oodbench.core.wording import counted
from oodbench.reports.formats.escaping import csv_text
from oodbench.results.choosing import Query, choose


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.predict", description=__doc__)
    add = parser.add_argument
    add("--input_dir", type=Path, required=True, help="a sweep's or a run's folder")
    add("--images", required=True, help="a picture, or a folder of them")
    add(
        "--output_dir",
        type=Path,
        help="for predictions.csv and the transferred images (default: CSV on standard output)",
    )
    add("--posthoc", "--dsi", metavar="VARIANT", help="one of the sweep's DSI variants")
    add("--selection", default="validation", help="the rule that picks the model (default: validation)")
    add("--dataset", help="this and the next four are needed where the sweep has several")
    add("--algorithm")
    add("--row", metavar="LABEL")
    add("--test_domain", "--test_env", "--test_envs", type=cli.domain, help="the domain that the model held out")
    add("--train_domain", "--train_env", "--train_envs", type=cli.domain, help="a single-source model's domain")
    add("--trial_seed", type=int, default=0)
    add("--plugin", action="extend", nargs="+", default=[], metavar="FILE.py", help="for an algorithm of your own")
    arguments = parser.parse(argv)
    output_dir = arguments.output_dir
    if output_dir and output_dir.exists() and any(output_dir.iterdir()):
        raise UserError(f"{output_dir} is not empty; choose a new --output_dir")
    load_plugins(arguments.plugin)
    choice = choose(arguments.input_dir, Query._make(getattr(arguments, name) for name in Query._fields))

    from oodbench.compute.hardware import tune_process
    from oodbench.dsi import DSI

    tune_process()
    frame = DSI.from_choice(choice).predict_folder(arguments.images, output_dir and output_dir / "transferred")
    text = csv_text(list(frame.columns), frame.round(6).to_dict("records"))
    if output_dir:
        write_text(output_dir / "predictions.csv", text)
        print(f"Wrote {counted(len(frame), 'prediction')} to {output_dir / 'predictions.csv'}", file=sys.stderr)
    else:
        sys.stdout.write(text)
    return 0


if __name__ == "__main__":
    cli.run(main)
