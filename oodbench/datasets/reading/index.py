"""From lists of image files to a dataset's contents: one class map, fingerprints, a kept index."""

import hashlib
import os
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike
from tqdm import tqdm

from oodbench.compute import interruption
from oodbench.compute.machine import available_cores
from oodbench.core.errors import UserError
from oodbench.core.files import whole
from oodbench.core.hashing import digest
from oodbench.datasets.base import Contents, Dataset, Domain, name_key, refuse_twins
from oodbench.datasets.reading.decoding import decode, upright_size
from oodbench.datasets.reading.layouts import FilesByClass

_FILES_PER_TASK = 256
_ENTRY = np.dtype([("size", "<i4", 2), ("checksum", "V16")])


@dataclass(frozen=True)
class Listing:
    """One domain's files, in the order that numbers its images. The other fields have an entry for each file."""

    paths: Sequence[str]
    labels: ArrayLike
    """Positions in the list of classes."""
    stated_split: ArrayLike | None = None
    subjects: Sequence[Hashable] | None = None
    """Names that mean the same in every domain. An empty one is nobody's."""
    groups: ArrayLike | None = None
    """Positions in the list of groups; -1 for none."""


def index_listings(
    dataset: Dataset,
    listings: Mapping[str, Listing],
    classes: Sequence[str],
    groups: Sequence[str] = (),
    skipped: Sequence[str] = (),
) -> Contents:
    domains, remarks, checksums = [], [], {}
    for name, listing in listings.items():
        domain, checksums[name] = _domain(dataset, name, list(listing.paths), np.asarray(listing.labels, np.int64))
        stated = {
            key: np.asarray(value, np.int64)
            for key in ("stated_split", "groups")
            if (value := getattr(listing, key)) is not None
        }
        if stated:
            domain = replace(
                domain, fingerprint=digest(domain.fingerprint, {k: v.tolist() for k, v in stated.items()}), **stated
            )
        domains.append(domain)
        if absent := [classes[label] for label in np.setdiff1d(np.arange(len(classes)), domain.labels)]:
            remarks.append(f"{name} has no images of {', '.join(absent[:5])}{' ...' * (len(absent) > 5)}")
    for first, second in combinations(checksums, 2):
        if shared := len(checksums[first] & checksums[second]):
            remarks.append(f"{first} and {second} share {shared} identical files")
    if skipped:
        remarks.append(f"left out {len(skipped)} files that are not images of a class, such as {skipped[0]}")
    if len(classes) < 2:
        raise UserError(f"{dataset.name} has only one class, {classes[0]!r}")
    return Contents(
        classes, domains, digest([domain.fingerprint for domain in domains]), remarks=remarks, groups=groups
    )


def index_files(
    dataset: Dataset,
    files: Mapping[str, FilesByClass],
    skipped: Sequence[str] = (),
    spellings: Sequence[str] | None = None,
) -> Contents:
    """Number the classes across all domains, and the images by class and then as listed.

    A published dataset passes `spellings`, its class names that are not in lower case, so that
    every copy of it has the same names in the same order.
    """
    classes = _class_names(files, spellings)
    label_of = {name_key(name): label for label, name in enumerate(classes)}
    listings = {}
    for name, by_class in files.items():
        by_label = dict(sorted((label_of[name_key(key)], paths) for key, paths in by_class.items()))
        labels = np.repeat(list(by_label), [len(paths) for paths in by_label.values()])
        listings[name] = Listing([path for paths in by_label.values() for path in paths], labels)
    return index_listings(dataset, listings, classes, skipped=skipped)


def _class_names(files: Mapping[str, FilesByClass], spellings: Sequence[str] | None) -> list[str]:
    names: dict[str, str] = {}
    for domain, by_class in files.items():
        refuse_twins(f"{domain} classes", by_class)
        for name in by_class:
            names.setdefault(name_key(name), unicodedata.normalize("NFC", name))
    if spellings is None:
        return [names[key] for key in sorted(names)]
    known = {name_key(name): name for name in spellings}
    return sorted(known.get(key, name.lower()) for key, name in names.items())


def _domain(dataset: Dataset, name: str, paths: list[str], labels: np.ndarray) -> tuple[Domain, set[bytes]]:
    stamps = np.fromiter((_stamp(os.stat(path)) for path in paths), np.dtype((np.int64, 3)), len(paths))
    signature = hashlib.sha256(os.fsencode("\0".join(paths)) + stamps.tobytes()).hexdigest()[:20]
    entries = _kept_index(Path(dataset.ref.cache_dir, "index", f"{signature}.npy"), name, paths)
    fingerprint = hashlib.sha256(entries["checksum"].tobytes() + labels.astype("<i8").tobytes()).hexdigest()

    def read(image: int) -> np.ndarray:
        with open(paths[image], "rb") as file:
            # Otherwise new pixels could be cached or scored under the old fingerprint.
            if _stamp(os.fstat(file.fileno())) != tuple(stamps[image]):
                raise UserError(f"{paths[image]} changed after it was indexed; launch again")
            return decode(file.read(), paths[image], dataset.image_size)

    return Domain(name, labels, fingerprint[:20], read, entries["size"], paths), set(entries["checksum"].tolist())


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _kept_index(path: Path, name: str, paths: list[str]) -> np.ndarray:
    """Each file's size in pixels and checksum. Files are read again only when a stamp changes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            tasks = [paths[start : start + _FILES_PER_TASK] for start in range(0, len(paths), _FILES_PER_TASK)]
            with ThreadPoolExecutor(available_cores()) as pool:
                done = tqdm(pool.map(_entries, tasks), f"Indexing {name}", len(tasks), leave=False, disable=None)
                entries = np.concatenate(list(done))
            with whole(path) as scratch, scratch.open("wb") as file:
                np.save(file, entries)
    return np.load(path)


def _entries(paths: list[str]) -> np.ndarray:
    interruption.check()
    rows = []
    for path in paths:
        data = Path(path).read_bytes()
        rows.append((upright_size(data, path), hashlib.sha256(data).digest()[:16]))
    return np.array(rows, _ENTRY)
