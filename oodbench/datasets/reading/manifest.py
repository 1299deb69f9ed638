"""The user's dataset as a CSV file with a row for each image."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from oodbench.core.errors import UserError
from oodbench.core.settings import Settings
from oodbench.core.wording import counted
from oodbench.datasets.base import (
    Caution,
    Contents,
    Dataset,
    DatasetOptions,
    DatasetRef,
    name_key,
    refuse_twins,
    whole_number,
)
from oodbench.datasets.reading.layouts import PART_NAMED
from oodbench.datasets.reading.rows import FileFinder, index_rows, located, one_spelling
from oodbench.datasets.reading.table import Table

SUBJECT_NAMES = ("subject", "patient", "case", "slide", "lesion")
"""The first that a file has is taken. A patient has cases, slides and lesions, so it keeps them together too."""
_PLAIN_NAMES = {
    "split": ["split"],
    "subject": [name + ending for name in SUBJECT_NAMES for ending in ("id", "")],
    "group": ["group"],
}
_BLANKS = {"", "nan", "NaN", "NULL", "<NA>", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
"""What spreadsheets, databases and pandas write for a missing value."""
_NOBODY = {"na", "n/a", "none", "null", "unknown", "-", "?"}
_FIELD = re.compile(r"\{([^{}]+)\}")
_SKIPPING = "correct that, or set dataset_options.skip_incomplete = true to leave such rows out"


class Columns(Settings):
    """The file's name for each role. Several columns are joined; an empty name turns an optional role off."""

    path: str = Field("path", min_length=1)
    domain: str | list[str] = Field("domain", min_length=1)
    label: str = Field("label", min_length=1)
    split: str | None = None
    subject: str | list[str] | None = None
    group: str | list[str] | None = None


class ManifestOptions(DatasetOptions):
    columns: Columns = Field(default_factory=lambda: Columns.parse({}))
    path_template: str | list[str] = ""
    """Such as `images/{image_id}.jpg`. Of several, the first that gives a file counts."""
    skip_incomplete: bool = False


class Manifest(Dataset):
    """Paths are relative to the file."""

    Options = ManifestOptions
    options: ManifestOptions

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self.name = Path(ref.name).stem
        self._templates = _as_list(self.options.path_template) or [f"{{{self.options.columns.path}}}"]
        self._roles = {role: _as_list(names) for role, names in self.options.columns if names is not None}
        self._roles["path"] = list(dict.fromkeys(_FIELD.findall("".join(self._templates))))
        if not self._roles["path"]:
            raise UserError("dataset_options.path_template should name a column, as in images/{image_id}.jpg")
        self._table = Table(Path(ref.name), self._named_columns(), self._adopt_plain_columns)
        self._values = {role: self._read(role) for role, names in self._roles.items() if names}
        self._rows = self._complete_rows()
        sizes = Counter(self._values["domain"][row] for row in self._rows)
        self.domain_names = sorted(sizes, key=name_key)
        self.expected_sizes = [sizes[name] for name in self.domain_names]
        refuse_twins("domains", self.domain_names)
        if len(self.domain_names) < 2:
            raise UserError(f"{ref.name} should list two or more domains")
        if "split" in self._values:
            self.stated_parts = {name: set() for name in self.domain_names}
            for row, part in zip(self._rows, self._stated_split(self._rows), strict=True):
                self.stated_parts[self._values["domain"][row]].add(part)

    def load(self, trial_seed: int) -> Contents:
        row_of = self._find_files()
        rows = list(row_of.values())
        values = {role: [column[row] for row in rows] for role, column in self._values.items() if role != "path"}
        contents = index_rows(
            self,
            list(row_of),
            values["domain"],
            values["label"],
            self._stated_split(rows) if "split" in values else None,
            values.get("subject"),
            values.get("group"),
        )
        used = ", ".join(f"{role} = {' + '.join(names)}" for role, names in self._roles.items() if names)
        remarks, cautions = [f"columns: {used}", *contents.remarks], list(contents.cautions)
        total = len(self._table.lines)
        if len(rows) < total:
            remarks.append(f"left out {self._table.where(sorted(set(range(total)) - set(rows)))}")
            cautions.append(
                Caution(text=f"{total - len(rows):,} of the file's {total:,} rows were left out as incomplete")
            )
        for role, effect in [("subject", "may fall on any side of a split"), ("group", "count in no group")]:
            if blank := [row for row, value in zip(rows, values.get(role, ()), strict=False) if not value]:
                remarks.append(f"{self._table.where(blank)}: the {role} is empty")
                cautions.append(Caution(text=f"Images without a {role} ({len(blank):,} of {len(rows):,}) {effect}"))
        return replace(contents, remarks=remarks, cautions=cautions)

    def _named_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._roles.values() for name in names))

    def _adopt_plain_columns(self, header: list[str]) -> list[str]:
        """A column that the user has given one role is not taken for another."""
        taken = {name_key(name) for role, names in self._roles.items() if role != "path" for name in names}
        free = {name_key(name): name for name in header if name_key(name) not in taken}
        for role, plain_names in _PLAIN_NAMES.items():
            self._roles.setdefault(role, [free[name] for name in plain_names if name in free][:1])
        return self._named_columns()

    def _read(self, role: str) -> list[str]:
        """Each row's value, which is empty if any of its cells is."""
        columns = [self._cleaned(role, name) for name in self._roles[role]]
        return (
            columns[0] if len(columns) == 1 else [", ".join(cells) * all(cells) for cells in zip(*columns, strict=True)]
        )

    def _cleaned(self, role: str, name: str) -> list[str]:
        cells = self._table[name]
        values = set(cells) - _BLANKS
        if not "".join(values).isprintable():
            for row, cell in enumerate(cells):
                if any(character < " " for character in cell):
                    raise UserError(f"{self._table.where([row])}: the {role} {cell!r} holds a control character")
        if role == "path":
            return ["" if cell in _BLANKS else cell for cell in cells]
        if role == "subject":
            spelling = {value: _subject_key(value) for value in values}
        else:
            # Among numbers, NA is a missing value. Among names it may be North America.
            stated = {value for value in values if value.lower() not in ("na", "n/a")}
            if all(whole_number(value) is not None for value in stated):
                values = stated
            spelling = one_spelling(f"{role}s", values)
            if role == "group":
                refuse_twins("groups", set(spelling.values()))
        return [spelling.get(cell, "") for cell in cells]

    def _complete_rows(self) -> Sequence[int]:
        incomplete: set[int] = set()
        for role in ("path", "domain", "label", "split"):
            blank = [row for row, value in enumerate(self._values.get(role, ())) if not value]
            if blank and not self.options.skip_incomplete:
                column = "" if self._roles[role] == [role] else f" ({' + '.join(self._roles[role])})"
                raise UserError(f"{self._table.where(blank)}: the {role}{column} is empty; {_SKIPPING}")
            incomplete.update(blank)
        return [row for row in range(len(self._table.lines)) if row not in incomplete]

    def _stated_split(self, rows: Sequence[int]) -> list[int]:
        cells = self._values["split"]
        try:
            return [PART_NAMED[cells[row].lower()] for row in rows]
        except KeyError as error:
            strange = [row for row in rows if cells[row].lower() == error.args[0]]
            raise UserError(
                f"{self._table.where(strange)}: the split {cells[strange[0]]!r} is not train, val or test; "
                'to ignore the column, set dataset_options.columns.split = ""'
            ) from None

    def _find_files(self) -> dict[str, int]:
        """The row of each file."""
        base, finder = str(self._table.path.parent), FileFinder()
        candidates = [self._filled(template) for template in self._templates]
        row_of: dict[str, int] = {}
        missing = []
        for row in self._rows:
            for written in candidates:
                if path := finder.find(base, written[row]):
                    break
            if not path:
                missing.append(row)
            elif row_of.setdefault(path, row) != row:
                first = self._table.lines[row_of[path]]
                raise UserError(f"{self._table.where([row])}: {written[row]} is already on line {first}")
        if missing and not (self.options.skip_incomplete and row_of):
            advice = (
                _SKIPPING
                if row_of
                else "paths are relative to this file, and dataset_options.path_template builds them"
            )
            example = located(base, candidates[0][missing[0]])
            others = f", nor for {counted(len(missing) - 1, 'other row')}" * (len(missing) > 1)
            raise UserError(f"{self._table.where(missing)}: there is no file {example}{others}; {advice}")
        return row_of

    def _filled(self, template: str) -> list[str]:
        """Not by `str.format`, which reads dots and brackets in a column's name as code."""
        pieces, n_rows = _FIELD.split(template), len(self._table.lines)
        columns = [self._table[piece] if odd % 2 else [piece] * n_rows for odd, piece in enumerate(pieces)]
        return list(map("".join, zip(*columns, strict=True)))


def _as_list(names: str | list[str]) -> list[str]:
    return [name for name in ([names] if isinstance(names, str) else names) if name]


def _subject_key(name: str) -> str:
    """Doubtful spellings count as one subject, since that cannot leak."""
    if (number := whole_number(name)) is not None:
        return str(number)
    return "" if name.lower() in _NOBODY else name_key(name)
