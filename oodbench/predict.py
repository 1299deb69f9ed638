"""Classify your own pictures with a sweep's selected model, alone or with a post-hoc method."""

import sys
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.cli import cell
from oodbench.core.files import write_text
from oodbench.core.wording import counted
from oodbench.reports.formats.escaping import csv_text


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.predict", description=__doc__)
    add = parser.add_argument
    add("--images", required=True, help="a picture, or a folder of them")
    add(
        "--output_dir",
        type=Path,
        help="for predictions.csv and the transferred images (default: CSV on standard output)",
    )
    cell.add_flags(parser)
    arguments = parser.parse(argv)
    choice, output_dir = cell.chosen(arguments), arguments.output_dir

    from oodbench.compute.hardware import tune_process
    from oodbench.dsi import DSI
    from oodbench.posthoc.pictures import predict_folder

    tune_process()
    if choice.applied and choice.applied.method != "dsi":
        frame = predict_folder(choice, Path(arguments.images))
    else:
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
