"""The user's dataset as a CSV file of path, domain and label."""

import csv
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.datasets.base import Contents, Dataset, DatasetRef, name_key, refuse_twins
from oodbench.datasets.reading.index import index_files
from oodbench.datasets.reading.layouts import FilesByClass, file_order

COLUMNS = ("path", "domain", "label")


class Manifest(Dataset):
    """Paths are relative to the file. The order of the rows does not matter."""

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self._path = Path(ref.name)
        self.name = self._path.stem
        self._rows = list(_read_rows(self._path))
        sizes = Counter(domain for _, _, domain, _ in self._rows)
        self.domain_names = sorted(sizes, key=name_key)
        self.expected_sizes = [sizes[name] for name in self.domain_names]
        refuse_twins("domains", self.domain_names)
        if len(self.domain_names) < 2:
            raise UserError(f"{self._path} should list two or more domains")

    def load(self, trial_seed: int) -> Contents:
        files: dict[str, FilesByClass] = {name: {} for name in self.domain_names}
        first_line: dict[str, int] = {}
        for line, written, domain, label in self._rows:
            path = os.path.normpath(self._path.parent / written.replace("\\", "/"))
            # A list made on a Mac may encode accents differently from the disk that now holds the files.
            spellings = [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
            if not (path := next(filter(os.path.isfile, spellings), "")):
                raise UserError(f"{self._path}, line {line}: there is no file {spellings[0]}")
            # A repeated image could land on both sides of a split.
            if first_line.setdefault(path, line) != line:
                raise UserError(f"{self._path}, line {line}: {written} is already on line {first_line[path]}")
            files[domain].setdefault(label, []).append(path)
        for by_class in files.values():
            for paths in by_class.values():
                paths.sort(key=file_order)
        return index_files(self, files)


def _read_rows(path: Path) -> Iterator[tuple[int, str, str, str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    start, delimiter, header = _find_header(path, lines)
    for line, row in _parse(path, lines, start, delimiter):
        cells = [cell.strip() for cell in row]
        if not any(cells) or [cell.lower() for cell in cells] == header:
            continue
        where = f"{path}, line {line}"
        if any(cells[len(header) :]):
            raise UserError(f"{where}: more cells than columns; quote values that contain {delimiter!r}")
        values = dict(zip(header, cells, strict=False))
        for column in COLUMNS:
            if not values.get(column):
                raise UserError(f"{where}: the {column} is empty")
            if any(character < " " for character in values[column]):
                raise UserError(f"{where}: the {column} {values[column]!r} holds a control character")
        domain, label = (unicodedata.normalize("NFC", values[column]) for column in ("domain", "label"))
        yield line, values["path"], domain, label


def _parse(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Strictly, or one stray quote would swallow the rows after it."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield line, row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: its quotes do not match ({error})") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Spreadsheets put titles above the header, and separate by comma, semicolon or tab."""
    for number, line in enumerate(lines[:20], start=1):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if all(header.count(column) == 1 for column in COLUMNS):
                return number, delimiter, header
    raise UserError(f"{path} needs a header row that names each of path, domain and label once")
