"""Finding domains, classes and image files in folders as users have them."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.datasets.base import TEST, TRAIN, VALIDATION, name_key

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
UNREAD_SUFFIXES = (".gif", ".jfif", ".jpe", ".jp2", ".avif", ".heic", ".heif", ".dcm")
"""Pictures too, so a table says when some were left out."""
MAX_NESTING = 4
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
PART_NAMED = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation", "dev", "crossval"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}
SPLIT_NAMES = {*PART_NAMED, "full"}
_WRAPPER_NAMES = {"images", "image", "imgs"}

FilesByClass = dict[str, list[str]]


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_NAMES]


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in _visible(folder) if entry.is_dir())


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def file_order(name: str) -> str:
    """DomainBed's order, whatever the case of the extension and the encoding of accents."""
    stem, _, suffix = unicodedata.normalize("NFC", name).rpartition(".")
    return f"{stem}.{suffix.lower()}"


def walk_files(folder: str | Path, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """A folder's files in order, then its subfolders', following links."""
    real = os.path.realpath(folder)
    if real in _ancestors:
        raise UserError(f"{folder} links back to a folder that contains it")
    below = []
    for entry in sorted(_visible(folder), key=lambda entry: file_order(entry.name)):
        if entry.is_dir():
            below.append(entry.path)
        else:
            _refuse_dead_link(entry)
            yield entry.path
    for path in sorted(below):
        yield from walk_files(path, (*_ancestors, real))


def _refuse_dead_link(entry: os.DirEntry[str]) -> None:
    if entry.is_symlink() and not os.path.exists(entry.path):
        raise UserError(f"{entry.path} is a link to something that does not exist")


def has_classes(folder: Path) -> bool:
    return _hold_images(subfolders(folder))


def scan_domain(folder: Path, skipped: list[str]) -> FilesByClass:
    """Images by class folder name. Files that are left out are added to `skipped`."""
    folder = _unwrapped(folder)
    first, *others = _split_folders(folder) or [folder]
    found = _scan_classes(first, skipped)
    for split in others:
        for name, images in _scan_classes(split, skipped).items():
            known = found.setdefault(name, [])
            known += _not_among(images, known) if first.name.lower() == "full" else images
            known.sort(key=lambda path: file_order(os.path.basename(path)))
    if not found:
        raise UserError(f"{folder} has no class folders with images")
    return found


def _unwrapped(folder: Path) -> Path:
    """Office-31 has its classes in `domain/images`."""
    children = subfolders(folder)
    for child in children:
        if child.name.lower() in _WRAPPER_NAMES and has_classes(child) and not _hold_images(children, but=[child]):
            return child
    return folder


def _hold_images(folders: Sequence[Path], but: Sequence[Path] = ()) -> bool:
    return any(is_image(path) for folder in folders if folder not in but for path in walk_files(folder))


def _scan_classes(folder: Path, skipped: list[str]) -> FilesByClass:
    found = {}
    for entry in _visible(folder):
        if entry.is_dir():
            if entry.name.lower() in SPLIT_NAMES and has_classes(Path(entry.path)):
                raise UserError(f"{entry.path} looks like a split, but has classes beside it; move one or the other")
            images: list[str] = []
            for path in walk_files(entry.path):
                (images if is_image(path) else skipped).append(path)
            if images:
                found[entry.name] = images
        else:
            _refuse_dead_link(entry)
            if is_image(entry.name):
                skipped.append(entry.path)
    return found


def _split_folders(folder: Path) -> list[Path]:
    """Dassl's `train`, `val` and `test` inside a domain. `full` repeats some or all of them, and comes first."""
    children = subfolders(folder)
    splits = [child for child in children if child.name.lower() in SPLIT_NAMES and has_classes(child)]
    if not splits or _hold_images(children, but=splits):
        return []
    return sorted(splits, key=lambda split: split.name.lower() != "full")


def _not_among(paths: list[str], known: list[str]) -> list[str]:
    """By content, since the splits name their copies differently."""
    by_size = defaultdict(list)
    for path in known:
        by_size[os.path.getsize(path)].append(path)
    return [p for p in paths if not any(filecmp.cmp(p, twin, shallow=False) for twin in by_size[os.path.getsize(p)])]


def children_named(folder: Path, names: Sequence[str]) -> list[Path]:
    keys = {name_key(name) for name in names}
    return [child for child in subfolders(folder) if name_key(child.name) in keys]


def find_folder(starts: Sequence[Path], fits: Callable[[Path], bool]) -> Path | None:
    """The shallowest folder at or below `starts` that fits."""
    level = list(starts)
    for _ in range(MAX_NESTING + 1):
        found = list({folder.resolve(): folder for folder in level if fits(folder)}.values())
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} both look like the dataset; keep one")
        if found:
            return found[0]
        level = [child for folder in level for child in subfolders(folder)]
    return None
