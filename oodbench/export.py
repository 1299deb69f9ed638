"""Write a sweep's selected model as ONNX and safetensors, with its classes and a model card."""

import sys
from collections.abc import Sequence
from pathlib import Path

from oodbench import cli
from oodbench.cli import cell
from oodbench.core.extras import require_extra


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser(prog="python -m oodbench.export", description=__doc__)
    parser.add_argument("--output_dir", type=Path, required=True, help="a new or empty folder")
    cell.add_flags(parser)
    arguments = parser.parse(argv)
    require_extra("export", "exporting")
    choice = cell.chosen(arguments)

    from oodbench.exporting.bundle import export

    export(choice, arguments.output_dir.absolute())
    print(f"Wrote model.onnx, model.safetensors, classes.json and README.md to {arguments.output_dir}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    cli.run(main)
