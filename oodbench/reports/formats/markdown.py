"""Tables as Markdown."""

from collections.abc import Sequence

from oodbench.reports.formats import escaping
from oodbench.reports.tables.table import Entry, Table


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def cell(entry: Entry) -> str:
        return f"**{escaping.markdown(str(entry))}**" if entry.bold else escaping.markdown(str(entry))

    blocks = []
    for table in tables:
        head = [line([escaping.markdown(name) for name in table.header]), line(["---"] * len(table.header))]
        grid = "\n".join([*head, *(line([cell(entry) for entry in row]) for row in table.rows)])
        blocks += [f"### {escaping.markdown(table.title)}", escaping.markdown(table.full_caption), grid]
        blocks += map(escaping.markdown, table.notes)
    return "\n\n".join([*blocks, *map(escaping.markdown, notes)]) + "\n"
