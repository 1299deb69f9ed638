"""The user's images as rows of a table, whether a CSV file or lists gave them."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np

from oodbench.core.errors import UserError
from oodbench.datasets.base import Contents, Dataset, whole_number
from oodbench.datasets.reading.index import Listing, class_map, index_listings
from oodbench.datasets.reading.layouts import file_order


class FileFinder:
    """Lists each folder once, which is much quicker than asking after each of its files."""

    def __init__(self) -> None:
        self._files_in: Callable[[str], set[str]] = cache(_files_in)

    def find(self, base: str, written: str) -> str:
        """The file that a list means, or the empty string."""
        path = located(base, written)
        folder, _, name = path.rpartition("/")
        if name in self._files_in(folder):
            return path
        # A list made on a Mac may encode accents differently from the disk that now holds the files.
        return next(filter(os.path.isfile, [path, *(unicodedata.normalize(f, path) for f in ("NFC", "NFD"))]), "")


def located(base: str, written: str) -> str:
    written = written.replace("\\", "/")
    return os.path.normpath(written if written.startswith("/") else f"{base}/{written}")


def _files_in(folder: str) -> set[str]:
    try:
        with os.scandir(folder or "/") as entries:
            return {entry.name for entry in entries if entry.is_file()}
    except OSError:
        return set()


def one_spelling(kind: str, names: Iterable[str]) -> dict[str, str]:
    """A spreadsheet writes one number as `1` in some rows and `1.0` in others. `01` may be a code of its own."""
    spelling = {name: unicodedata.normalize("NFC", name) for name in names}
    shortest: dict[int, str] = {}
    for name in sorted(spelling, key=lambda name: (len(name), name)):
        if (number := whole_number(name)) is not None:
            spelling[name] = shortest.setdefault(number, name)
            if re.split("[.,]", name)[0] != re.split("[.,]", spelling[name])[0]:
                raise UserError(
                    f"the {kind} {spelling[name]!r} and {name!r} are one number; write them alike, or rename one"
                )
    return spelling


def index_rows(
    dataset: Dataset,
    paths: Sequence[str],
    domains: Sequence[str],
    labels: Sequence[str],
    stated_split: Sequence[int] | None = None,
    subjects: Sequence[str] | None = None,
    groups: Sequence[str] | None = None,
) -> Contents:
    """Images are numbered by class and then by path, as in a folder, so the order of the rows does not matter."""
    rows_of: dict[str, list[int]] = {name: [] for name in dataset.domain_names}
    for row, domain in enumerate(domains):
        rows_of[domain].append(row)
    classes, label_of = class_map({name: sorted({labels[row] for row in rows}) for name, rows in rows_of.items()})
    group_names = sorted(set(groups or ()) - {""})
    group_of = {"": -1} | {name: number for number, name in enumerate(group_names)}
    listings = {}
    for name, rows in rows_of.items():
        rows.sort(key=lambda row: (label_of[labels[row]], file_order(paths[row])))
        listings[name] = Listing(
            [paths[row] for row in rows],
            np.array([label_of[labels[row]] for row in rows]),
            stated_split and [stated_split[row] for row in rows],
            subjects and [subjects[row] for row in rows],
            groups and [group_of[groups[row]] for row in rows],
        )
    return index_listings(dataset, listings, classes, group_names, own=True)
