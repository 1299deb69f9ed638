"""Datasets laid out as domain/class/image."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from oodbench.core.errors import UserError
from oodbench.core.wording import counted
from oodbench.datasets.base import DATASETS, Caution, Contents, Dataset, DatasetRef, name_key, refuse_twins, some_of
from oodbench.datasets.reading import layouts
from oodbench.datasets.reading.index import index_files

Counts = Mapping[str, int | None]
Aliases = Mapping[str, Sequence[str]]


class ImageFolder(Dataset):
    """A published dataset: its domains are found by name, and its counts are checked."""

    counts: ClassVar[Counts]
    """The published number of images in each domain, in the domains' order."""
    n_classes: ClassVar[int | None] = None
    class_spellings: ClassVar[Sequence[str]] = ()
    folder_names: ClassVar[Sequence[str]] = ()
    """Names of the dataset's folder besides the class's. Downloads use the first."""
    domain_aliases: ClassVar[Aliases] = {}

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        self.domain_names = list(self.counts)
        self.expected_sizes = [count or 0 for count in self.counts.values()]

    def load(self, trial_seed: int) -> Contents:
        skipped: list[str] = []
        contents = index_files(self, self.list_files(skipped), skipped, self.class_spellings)
        sizes = {domain.name: len(domain) for domain in contents.domains}
        return replace(contents, differences=self.differences_of(sizes, len(contents.classes)))

    @classmethod
    def differences_of(cls, sizes: Mapping[str, int], n_classes: int) -> list[str]:
        """How a copy with so many images in each domain differs from the published dataset."""
        differences = [f"{name} is missing" for name in cls.counts if name not in sizes]
        differences += [
            f"{name} has {size:,} images, not the published {cls.counts[name]:,}"
            for name, size in sizes.items()
            if cls.counts[name] not in (None, size)
        ]
        if cls.n_classes not in (None, n_classes):
            differences.append(f"there are {n_classes} classes, not {cls.n_classes}")
        return differences

    def list_files(self, skipped: list[str]) -> dict[str, layouts.FilesByClass]:
        root = self._root()
        files = {}
        for name in self.domain_names:
            folder, *others = self._domain_folders(root, name)
            if others:
                raise UserError(f"{folder} and {others[0]} both look like the domain {name}; keep one")
            files[name] = layouts.scan_domain(folder, skipped)
        return files

    def _domain_folders(self, root: Path, name: str) -> list[Path]:
        return layouts.children_named(root, [name, *self.domain_aliases.get(name, ())])

    def _root(self) -> Path:
        def fits(folder: Path) -> bool:
            return all(self._domain_folders(folder, name) for name in self.domain_names)

        if fits(self.data_dir):
            return self.data_dir
        names = [self.name, *self.folder_names]
        starts = layouts.children_named(self.data_dir, names)
        if not starts and name_key(self.data_dir.name) in map(name_key, names):
            starts = [self.data_dir]
        root = layouts.find_folder(starts, fits)
        if root is None:
            raise UserError(
                f"{self.name} is not in {self.data_dir}: expected {[*self.folder_names, self.name][0]}/ with "
                f"the folders {', '.join(self.domain_names)}. python -m oodbench.download can fetch it"
            )
        return root


class OwnFolder(Dataset):
    """The user's folder. Every subfolder that has classes with images is a domain."""

    def __init__(self, ref: DatasetRef) -> None:
        super().__init__(ref)
        folders = [Path(ref.name)]
        self.name = folders[0].resolve().name
        while len(folders) == 1:
            root = folders[0]
            folders = [child for child in layouts.subfolders(root) if layouts.has_classes(child)]
        if not folders and layouts.has_classes(root):
            raise UserError(f"{root} looks like one domain, as class/image; give a folder that holds two or more")
        if not folders:
            raise UserError(f"{ref.name} should hold two or more domains, as domain/class/image")
        if all(folder.name.lower() in layouts.SPLIT_NAMES for folder in folders):
            nested = (child for folder in folders for child in layouts.subfolders(folder) if layouts.has_classes(child))
            if example := next(nested, None):
                raise UserError(
                    f"{example} looks like split/domain; give a folder of domain/class/image, or a CSV file"
                )
        self._folders = sorted(folders, key=lambda folder: name_key(folder.name))
        self._strays = [child for child in layouts.subfolders(root) if child not in folders]
        self.domain_names = [unicodedata.normalize("NFC", folder.name) for folder in self._folders]
        refuse_twins("domains", self.domain_names)

    def load(self, trial_seed: int) -> Contents:
        skipped = [path for stray in self._strays for path in layouts.walk_files(stray) if layouts.is_image(path)]
        scans = [layouts.scan_domain(folder, skipped) for folder in self._folders]
        sizes = [sum(map(len, scan.values())) for scan in scans]
        differences = self._differences(sizes, len({name_key(name) for scan in scans for name in scan}))
        # A whole copy of a published dataset keeps DomainBed's splits, as it does when it is given by name.
        files = dict(zip(self.domain_names, scans, strict=True))
        contents = index_files(self, files, skipped, own=differences != [])
        cautions = list(contents.cautions)
        if unread := [path for path in skipped if path.lower().endswith(layouts.UNREAD_SUFFIXES)]:
            kinds = some_of(sorted({Path(path).suffix.lower() for path in unread}))
            cautions.append(Caution(text=f"Left out: {counted(len(unread), 'picture')} of other kinds ({kinds})"))
        return replace(contents, differences=differences or (), cautions=cautions)

    def _differences(self, sizes: Sequence[int], n_classes: int) -> list[str] | None:
        """From the published dataset that has just these domains, or this name and more domains. None without one."""
        found = []
        for name in DATASETS:
            known = DATASETS[name]
            if not issubclass(known, ImageFolder) or not any(getattr(known, "counts", {}).values()):
                continue
            published = {name_key(a): d for d in known.counts for a in (d, *known.domain_aliases.get(d, ()))}
            domains = [published.get(name_key(domain), "") for domain in self.domain_names]
            is_named = name_key(self.name) in map(name_key, [name, *known.folder_names])
            if all(domains) and (is_named or set(domains) == set(known.counts)):
                found.append((not is_named, known.differences_of(dict(zip(domains, sizes, strict=True)), n_classes)))
        return min(found, key=lambda one: (one[0], len(one[1])))[1] if found else None
