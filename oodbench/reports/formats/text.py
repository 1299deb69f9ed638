"""Tables as aligned text, for a terminal."""

import textwrap
from collections.abc import Sequence

from oodbench.reports.formats import escaping
from oodbench.reports.tables.table import Table

_WIDTH = 110


def as_text(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        grid = [[escaping.one_line(str(cell)) for cell in row] for row in table.rows]
        grid.insert(0, [escaping.one_line(name) for name in table.header])
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        grid.insert(1, ["-" * width for width in widths])
        lines = ["   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in grid]
        heading = [f"== {escaping.one_line(table.title)}", _wrapped(table.caption), ""]
        blocks.append("\n".join([*heading, *lines, *map(_wrapped, table.notes)]))
    return "\n\n".join([*blocks, *map(_wrapped, notes)]) + "\n"


def _wrapped(text: str) -> str:
    return textwrap.fill(escaping.one_line(text), _WIDTH)
