"""Turn the records in a folder, oodbench's or DomainBed's, into tables and figures."""

import sys
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.core.files import write_text
from oodbench.core.memory import collector_paused
from oodbench.reports.report import FORMATS, Report
from oodbench.results.metrics import METRICS

_FORMAT_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json", ".html": "html"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.collect_results", description=__doc__)
    add = parser.add_argument
    add("--input_dir", type=Path, required=True)
    add("--format", metavar="|".join(FORMATS), help="default: by the suffix of --output, else text")
    add("--latex", dest="format", action="store_const", const="latex", help="the same as --format latex")
    add("--selection", nargs="+", metavar="RULE", help="such as validation, leave_one_out or oracle")
    add("--metric", metavar="NAME", help=f"show this metric of the same picks: {', '.join(METRICS)}")
    add("--baseline", metavar="ROW", help="add each row's paired difference from this one (default: the sweep's)")
    add("--predictions", type=Path, metavar="FILE.csv", help="also save each picked model's prediction for each image")
    add("--top_hparams", action="store_true", help="rank each cell's draws, instead of the tables")
    add("--delta", type=float, help="the variation rule counts features this informative (default: the sweep's)")
    add("--r0", type=float, help="the variation rule's weight (default: the sweep's, else estimated)")
    add("--spread", choices=["stderr", "std"], default="stderr", help="what follows ± (the DSI paper gives std)")
    add("--all", action="store_true", help="show every recipe that a label has had, not only the last launched")
    add("--plugin", action="extend", nargs="+", default=[], metavar="FILE.py", help="for a rule or metric of your own")
    add("--details", action="store_true", help="add confidence intervals, regrets and the winning settings")
    add("--figures", type=Path, metavar="DIR", help="also save the figures there, as PNG and PDF")
    add(
        "--no_pictures", action="store_true", help="leave the data's pictures and their names out of report and figures"
    )
    add("--output", type=Path, metavar="FILE", help="default: standard output, or INPUT_DIR/report.html for html")
    arguments = parser.parse(argv)
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    arguments.format = arguments.format or _FORMAT_BY_SUFFIX.get(suffix, "text")
    report = Report(
        arguments.input_dir,
        arguments.selection,
        arguments.delta,
        arguments.r0,
        arguments.spread,
        arguments.all,
        arguments.plugin,
        arguments.metric,
        arguments.baseline,
        pictures=not arguments.no_pictures,
    )
    if arguments.top_hparams:
        text = report.render_top_hparams(arguments.format)
    else:
        text = report.render(arguments.format, arguments.details)
    if arguments.format == "csv":
        for note in report.collection.notes:
            print(note, file=sys.stderr)
    output = arguments.output or (arguments.input_dir / "report.html" if arguments.format == "html" else None)
    if output:
        write_text(output, text)
        print(f"Wrote {output}", file=sys.stderr)
    else:
        print(text, end="", flush=True)
    if arguments.predictions:
        print(
            *report.save_predictions(arguments.predictions), f"Wrote {arguments.predictions}", sep="\n", file=sys.stderr
        )
    if arguments.figures:
        for path in report.save_figures(arguments.figures):
            print(f"Wrote {path} and .pdf", file=sys.stderr)
    return 0


if __name__ == "__main__":
    with collector_paused():
        cli.run(main)
