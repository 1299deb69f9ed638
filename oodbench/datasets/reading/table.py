"""A CSV file's columns, however a spreadsheet saved it."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from oodbench.core.errors import UserError, unknown
from oodbench.datasets.base import name_key, some_of

_MAX_TITLE_LINES = 20


class Table:
    """The header is the first line that has all the `required` columns. Names are compared by `name_key`."""

    def __init__(self, path: Path, required: Sequence[str], wanted: Callable[[list[str]], Sequence[str]]) -> None:
        """`wanted` picks from the header the columns to keep."""
        self.path = path
        text = io.StringIO(read_text(path), newline="")
        start, delimiter, self.header = self._find_header(text, required)
        keys = [name_key(name) for name in self.header]
        kept = {name_key(name): name for name in wanted(self.header)}
        if twice := [name for key, name in kept.items() if keys.count(key) > 1]:
            raise UserError(f"{path} has two columns named {twice[0]}")
        self.lines: list[int] = []
        """Where each row starts in the file."""
        self._columns: dict[str, list[str]] = {key: [] for key in kept}
        adders = [(self._columns[key].append, keys.index(key)) for key in kept]
        for line, cells in self._rows(text, start, delimiter):
            self.lines.append(line)
            for add, position in adders:
                add(cells[position].strip())

    def __getitem__(self, name: str) -> list[str]:
        return self._columns[name_key(name)]

    def where(self, rows: Sequence[int]) -> str:
        return f"{self.path}, line{'s' * (len(rows) > 1)} {some_of([str(self.lines[row]) for row in rows], 5)}"

    def _rows(self, text: io.StringIO, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Strictly, or one stray quote would swallow the rows after it."""
        reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        line, width = start + 1, len(self.header)
        header = [name.lower() for name in self.header]
        try:
            for cells in reader:
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise UserError(
                            f"{self.path}, line {line}: more cells than columns; quote values with {delimiter!r}"
                        )
                    cells = (cells + [""] * width)[:width]
                # Files that were joined repeat the header.
                is_header = cells[1].strip().lower() == header[1] and [_bare(c).lower() for c in cells] == header
                if not is_header and "".join(cells).strip():
                    yield line, cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line}: its quotes do not match ({error})") from None

    def _find_header(self, text: io.StringIO, required: Sequence[str]) -> tuple[int, str, list[str]]:
        """Spreadsheets put titles above the header, and separate by comma, semicolon or tab."""
        candidates = []
        for number, line in enumerate(islice(text, _MAX_TITLE_LINES), start=1):
            for delimiter in ",;\t":
                cells = next(
                    csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), []
                )
                header = [_bare(cell) for cell in cells]
                keys = {name_key(name) for name in header}
                absent = [name for name in required if name_key(name) not in keys]
                if not absent and len(header) > 1:
                    return number, delimiter, header
                candidates.append((absent, [name for name in header if name]))
        absent, header = min(candidates, key=lambda one: (len(one[0]), -len(one[1])), default=([], []))
        advice = f"{unknown('column', absent[0], header)}. " if absent and len(header) > 1 else ""
        raise UserError(
            f"{self.path} needs a header row that names {', '.join(required)}: "
            f"{advice.replace('?.', '?')}dataset_options.columns maps other names"
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as {'CSV ' * (path.suffix != '.txt')}UTF-8") from None


def _bare(cell: str) -> str:
    return cell.strip().removeprefix("\ufeff")
