"""The user's dataset as a folder of `path label` lists, one or more for each domain."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import Field

from oodbench.core.errors import UserError
from oodbench.datasets.base import (
    TRAIN,
    Contents,
    Dataset,
    DatasetOptions,
    DatasetRef,
    name_key,
    refuse_twins,
    some_of,
    whole_number,
)
from oodbench.datasets.reading.layouts import IMAGE_SUFFIXES, PART_NAMED
from oodbench.datasets.reading.rows import FileFinder, index_rows, one_spelling
from oodbench.datasets.reading.table import read_text

_FILE_NAME = re.compile(rf"(?P<domain>.+?)(?:[_ .-](?P<part>{'|'.join(PART_NAMED)}))?(?:_kfold|_list)?", re.IGNORECASE)
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LINE = re.compile(rf'"?(?P<path>.+(?:{_SUFFIXES}))"?\s+"?(?P<label>[^\s"]+)"?', re.IGNORECASE)
_MENTIONS_AN_IMAGE = re.compile(rf'({_SUFFIXES})"?[ \t]+"?[^\s"]+"?[ \t]*(\r|$)'.encode(), re.IGNORECASE | re.MULTILINE)


class Entry(NamedTuple):
    where: str
    label: str
    part: int | None


class ListOptions(DatasetOptions):
    replace_prefix: dict[str, str] = Field(default_factory=dict)
    """For lists that were made on another machine. The empty prefix matches every path."""


def list_files(folder: Path) -> list[Path]:
    """Not the notes and class names that lie beside them."""
    texts = [path for path in sorted(folder.iterdir()) if path.suffix.lower() == ".txt" and path.name[0] != "."]
    # Without its zero bytes a UTF-16 list is recognised, and then refused by name.
    return [path for path in texts if _MENTIONS_AN_IMAGE.search(path.read_bytes().replace(b"\0", b""))]


class Lists(Dataset):
    """`art.txt` or `art_list.txt` is a whole domain; `art_train.txt` and `art_crossval_kfold.txt` are parts of one."""

    Options = ListOptions
    options: ListOptions

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self._folder = Path(ref.name)
        self.name = self._folder.resolve().name
        self._files = list_files(self._folder)
        lists = defaultdict(list)
        for path in self._files:
            named = _FILE_NAME.fullmatch(unicodedata.normalize("NFC", path.stem))
            assert named
            lists[named["domain"]].append(self._read(path, PART_NAMED.get((named["part"] or "").lower())))
        self.domain_names = sorted(lists, key=name_key)
        refuse_twins("domains", self.domain_names)
        if len(lists) < 2 or all(name.lower() in PART_NAMED for name in lists):
            raise UserError(f"{ref.name} should hold lists of two or more domains, such as art.txt and photo_train.txt")
        self._entries = {name: _joined(lists[name]) for name in self.domain_names}
        self.expected_sizes = [len(entries) for entries in self._entries.values()]
        self.stated_parts = {name: {e.part or TRAIN for e in own.values()} for name, own in self._entries.items()}

    def load(self, trial_seed: int) -> Contents:
        finder = FileFinder()
        rows = [(domain, *item) for domain, entries in self._entries.items() for item in entries.items()]
        base = self._base(finder, *rows[0][1:])
        entry_of: dict[str, Entry] = {}
        for _, written, entry in rows:
            if not (path := finder.find(base, written)):
                raise UserError(f"{entry.where}: there is no file {written} in {base}")
            if entry_of.setdefault(path, entry) is not entry:
                raise UserError(f"{entry.where}: {written} is already in {entry_of[path].where}")
        domains, entries = [domain for domain, _, _ in rows], entry_of.values()
        parts = [entry.part or TRAIN for entry in entries]
        is_split = any(entry.part is not None for entry in entries)
        labels = _class_names(domains, entry_of)
        contents = index_rows(self, list(entry_of), domains, labels, parts if is_split else None)
        remarks = [f"paths are relative to {base}", *contents.remarks]
        if others := [path.name for path in sorted(self._folder.glob("[!.]*.txt")) if path not in self._files]:
            remarks.append(f"left out {some_of(others)}, with no line of the form `path label`")
        return replace(contents, remarks=remarks)

    def _read(self, path: Path, part: int | None) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for number, line in enumerate(read_text(path).split("\n"), start=1):
            if not (line := line.strip().removeprefix("\ufeff")) or line.startswith("# "):
                continue
            where = f"{path}, line {number}"
            if not (found := _LINE.fullmatch(line)):
                raise UserError(f"{where}: {line[:80]!r} should be an image's path, a space and a label")
            written = self._with_new_prefix(found["path"].replace("\\", "/"))
            if written in entries:
                raise UserError(f"{where}: {written} is already in {entries[written].where}")
            entries[written] = Entry(where, found["label"], part)
        return entries

    def _with_new_prefix(self, path: str) -> str:
        for old, new in self.options.replace_prefix.items():
            if path.startswith(old := old.replace("\\", "/")):
                return os.path.join(os.path.expanduser(new), path.removeprefix(old).lstrip("/"))
        return path

    def _base(self, finder: FileFinder, written: str, entry: Entry) -> str:
        """The folder that the paths start from. Dassl's is `images`, and PACS's archive has `kfold`."""
        above = Path(os.path.normpath(self._folder)).parent
        bases = [self._folder, above, above / "images", above / "kfold", *filter(None, [self.ref.data_dir])]
        found = {os.path.realpath(path): str(base) for base in bases[::-1] if (path := finder.find(str(base), written))}
        if len(found) != 1:
            problem = (
                f"could be {' or '.join(found)}" if found else "is not beside the lists, above them or in --data_dir"
            )
            raise UserError(f"{entry.where}: {written} {problem}; dataset_options.replace_prefix says where it is")
        return found.popitem()[1]


def _joined(lists: list[dict[str, Entry]]) -> dict[str, Entry]:
    """A list that repeats all the others, as PACS's test lists do, gives a part only to the images that they lack."""
    *others, longest = sorted(lists, key=len)
    joined: dict[str, Entry] = {}
    if others and all(other.keys() <= longest.keys() for other in others):
        for other in others:
            for path, entry in other.items():
                if entry.label != longest[path].label:
                    raise UserError(f"{entry.where}: {path} has another label in {longest[path].where}")
        others = [other for other in others if len(other) < len(longest)]
        joined = longest if others else {path: entry._replace(part=None) for path, entry in longest.items()}
    else:
        others.append(longest)
    parts: dict[str, Entry] = {}
    for other in others:
        for path, entry in other.items():
            if parts.setdefault(path, entry) is not entry:
                raise UserError(f"{entry.where}: {path} is already in {parts[path].where}")
    return joined | parts


def _class_names(domains: list[str], entry_of: dict[str, Entry]) -> list[str]:
    """Numbered classes are named after their folders, if each has one of its own.

    The folders also give away lists that number the classes differently, such as one from 0 and one from 1.
    """
    spelling = one_spelling("labels", {entry.label for entry in entry_of.values()})
    labels = [spelling[entry.label] for entry in entry_of.values()]
    if any(whole_number(label) is None for label in spelling):
        return labels
    folders = [PurePosixPath(path).parent.name for path in entry_of]
    seen = {
        (domain, folder, label): entry
        for domain, folder, label, entry in zip(domains, folders, labels, entry_of.values(), strict=True)
    }
    in_class_folders = len(seen) == len({key[:2] for key in seen}) == len({key[::2] for key in seen})
    if not in_class_folders or len(seen) == len(set(domains)):
        return labels
    first: dict[str, tuple[str, Entry]] = {}
    for (_, folder, label), entry in seen.items():
        known, other = first.setdefault(name_key(folder), (label, entry))
        if known != label:
            raise UserError(f"{entry.where}: {folder} has the label {label}, but {known} in {other.where}")
    name_of = {label: folder for _, folder, label in reversed(seen)}
    return [name_of[label] for label in labels] if len(first) == len(name_of) else labels
