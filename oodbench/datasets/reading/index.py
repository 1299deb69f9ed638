"""From lists of image files to a dataset's contents: one class map, one bit depth, and the fingerprints."""

import hashlib
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from oodbench.core.errors import UserError
from oodbench.core.hashing import digest
from oodbench.core.wording import counted
from oodbench.datasets.base import Caution, Contents, Dataset, Domain, name_key, refuse_twins, some_of
from oodbench.datasets.reading.bundles import bundled, without_stated_leaks
from oodbench.datasets.reading.depth import FULL_DEPTH, STATED, depth_for
from oodbench.datasets.reading.layouts import FilesByClass
from oodbench.datasets.reading.stored_index import IndexedFiles

_MAX_REMARKED_DOMAINS = 5
_DARK = 8
"""A domain is nearly black if its brightest value is this many times below the scale's."""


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
    own: bool = False,
) -> Contents:
    """Only in the user's `own` data are identical images kept on one side: published splits stay as they are."""
    if empty := [name for name, listing in listings.items() if not len(listing.paths)]:
        raise UserError(f"{dataset.name} has no images in {some_of(empty)}")
    files = {name: IndexedFiles(name, one.paths, Path(dataset.ref.cache_dir)) for name, one in listings.items()}
    if len(classes) < 2:
        raise UserError(f"{dataset.name} has only one class, {classes[0]!r}")
    brightest = {name: int(indexed.entries["brightest"].max()) for name, indexed in files.items()}
    # One scale for the whole dataset keeps brightness comparable between images.
    peak = max(brightest.values())
    bit_depth = (dataset.options.bit_depth or depth_for(peak)) if peak > 0 else FULL_DEPTH
    subjects: dict[Hashable, int] = {}
    domains = [_domain(dataset, name, listings[name], files[name], bit_depth, subjects) for name in listings]
    remarks = _absent_classes(domains, classes)
    if own:
        domains, copies = without_stated_leaks(domains)
        if copies:
            remarks.append(f"left out {counted(copies, 'image')} with an identical one in a later part of the split")
    if own or subjects:
        domains = bundled(domains, by_checksum=own)
    domains = [_with_split_fingerprint(domain) for domain in domains]
    if skipped:
        remarks.append(
            f"left out {counted(len(skipped), 'file')} outside the classes or not images, such as {skipped[0]}"
        )
    if bit_depth != FULL_DEPTH:
        remarks.append(f"16-bit files are read as {bit_depth}-bit data; dataset_options.bit_depth sets that")
    cautions = []
    if dark := [name for name, value in brightest.items() if 0 < value * _DARK < 2**bit_depth]:
        cautions.append(Caution(text=f"The 16-bit images of {some_of(dark)} are nearly black, read as {bit_depth}-bit"))
    fingerprint = digest([domain.fingerprint for domain in domains], *_group_fingerprint(domains))
    return Contents(
        classes, domains, fingerprint, remarks=remarks, cautions=cautions, groups=groups, bit_depth=bit_depth
    )


def index_files(
    dataset: Dataset,
    files: Mapping[str, FilesByClass],
    skipped: Sequence[str] = (),
    spellings: Sequence[str] | None = None,
    own: bool = False,
) -> Contents:
    """Number the classes across all domains, and the images by class and then as listed.

    A published dataset passes `spellings`, its class names that are not in lower case, so that
    every copy of it has the same names in the same order.
    """
    classes, label_of = class_map({domain: list(by_class) for domain, by_class in files.items()}, spellings)
    listings = {}
    for name, by_class in files.items():
        by_label = dict(sorted((label_of[key], paths) for key, paths in by_class.items()))
        labels = np.repeat(list(by_label), [len(paths) for paths in by_label.values()])
        listings[name] = Listing([path for paths in by_label.values() for path in paths], labels)
    return index_listings(dataset, listings, classes, skipped=skipped, own=own)


def class_map(
    written: Mapping[str, Sequence[str]], spellings: Sequence[str] | None = None
) -> tuple[list[str], dict[str, int]]:
    """From each domain's class names as written: the classes, and the label for each written name."""
    for domain, own_names in written.items():
        refuse_twins(f"{domain} classes", own_names)
    keys = {name: name_key(name) for own_names in written.values() for name in own_names}
    names: dict[str, str] = {}
    for name, key in keys.items():
        names.setdefault(key, unicodedata.normalize("NFC", name))
    if spellings is None:
        classes = [names[key] for key in sorted(names)]
    else:
        known = {name_key(name): name for name in spellings}
        classes = sorted(known.get(key, name.lower()) for key, name in names.items())
    label_of = {name_key(name): label for label, name in enumerate(classes)}
    return classes, {name: label_of[key] for name, key in keys.items()}


def _domain(
    dataset: Dataset, name: str, listing: Listing, files: IndexedFiles, bit_depth: int, subjects: dict[Hashable, int]
) -> Domain:
    labels, entries = np.asarray(listing.labels, np.int64), files.entries
    checksums = entries["checksum"].tobytes()
    fingerprint = hashlib.sha256(checksums + labels.astype("<i8").tobytes()).hexdigest()[:20]
    if STATED in entries["brightest"] or (bit_depth != FULL_DEPTH and entries["brightest"].any()):
        fingerprint = digest(fingerprint, bit_depth)
    numbers = None
    if listing.subjects is not None:
        numbers = np.array([-1 if who == "" else subjects.setdefault(who, len(subjects)) for who in listing.subjects])
    return Domain(
        name,
        labels,
        fingerprint,
        partial(files.pixels, image_size=dataset.image_size, bit_depth=bit_depth),
        entries["size"],
        paths=listing.paths,
        groups=None if listing.groups is None else np.asarray(listing.groups, np.int64),
        stated_split=None if listing.stated_split is None else np.asarray(listing.stated_split, np.int64),
        checksums=np.frombuffer(checksums, "<i8")[::2],
        subjects=numbers,
    )


def _with_split_fingerprint(domain: Domain) -> Domain:
    columns = {"stated_split": domain.stated_split, "bundles": domain.bundles}
    deciding = {name: _checksum(column) for name, column in columns.items() if column is not None}
    return replace(domain, fingerprint=digest(domain.fingerprint, deciding)) if deciding else domain


def _group_fingerprint(domains: Sequence[Domain]) -> list[str]:
    """Which images share a group decides the worst group's score. What the groups are called does not."""
    groups = np.concatenate([np.full(len(d), -1) if d.groups is None else d.groups for d in domains])
    if groups.max() < 0:
        return []
    _, firsts, positions, _ = np.unique_all(groups)
    return [_checksum(np.where(groups < 0, -1, firsts[positions]))]


def _checksum(column: np.ndarray) -> str:
    return hashlib.sha256(column.astype("<i8").tobytes()).hexdigest()


def _absent_classes(domains: Sequence[Domain], classes: Sequence[str]) -> list[str]:
    absent = {d.name: np.flatnonzero(np.bincount(d.labels, minlength=len(classes)) == 0) for d in domains}
    absent = {name: labels for name, labels in absent.items() if len(labels)}
    if len(absent) > _MAX_REMARKED_DOMAINS:
        return [f"{len(absent)} of the {len(domains)} domains lack some classes"]
    return [
        f"{name} has no images of {some_of([classes[i] for i in labels.tolist()])}" for name, labels in absent.items()
    ]
