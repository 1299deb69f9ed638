"""Downloading, verifying and unpacking a dataset. Its folder appears whole or not at all."""

import logging
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from oodbench.core.errors import UserError
from oodbench.core.files import remove
from oodbench.core.hashing import digest, file_checksum
from oodbench.core.locks import holding
from oodbench.datasets import DatasetRef, ImageFolder, open_dataset
from oodbench.datasets.cache import ImageCache
from oodbench.datasets.download.sources import Archive, Source
from oodbench.datasets.reading import layouts

_TIMEOUT_SECONDS = 60
log = logging.getLogger(__name__)


def install(source: Source, data_dir: Path, by_hand: Sequence[Path] = (), mirror: str | None = None) -> None:
    """An existing folder is never touched. Downloads are kept until all is in place, so a retry resumes."""
    destination, work = data_dir / source.folder, data_dir / f".{source.folder}.download"
    given = _match(source, by_hand)
    data_dir.mkdir(parents=True, exist_ok=True)
    with holding(work.with_suffix(".lock")):
        if destination.is_dir() and any(destination.iterdir()):
            log.info("%s exists, and is left as it is", destination)
            return
        staged = work / "staged" / source.folder
        remove(staged)
        staged.mkdir(parents=True)
        try:
            for archive in source.archives:
                if archive.name in given:
                    _verify(path := given[archive.name], archive, source)
                else:
                    path = _download(archive, source, work, mirror)
                if source.unpack:
                    _unpack(path, staged)
                else:
                    shutil.copyfile(path, staged / archive.name)
            if source.arrange:
                source.arrange(staged)
            _check_layout(source, staged)
            _unwrapped(staged, source).rename(destination)
        finally:
            remove(staged)
        remove(work)


def check(name: str, data_dir: Path, cache_dir: Path, decode: bool) -> tuple[str, Sequence[str]]:
    """A summary of the dataset on disk, and how it differs from the published one."""
    dataset = open_dataset(DatasetRef(name=name, data_dir=str(data_dir.absolute()), cache_dir=str(cache_dir)))
    contents = dataset.load(trial_seed=0)
    if decode:
        cache = ImageCache(dataset, contents)
        for domain in contents.domains:
            cache.prepare(domain, [])
    lines = [contents.summary(dataset.name), *(f"  {remark}" for remark in contents.remarks)]
    return "\n".join(lines), contents.differences


def _match(source: Source, by_hand: Sequence[Path]) -> dict[str, Path]:
    names = [archive.name for archive in source.archives]
    for path in by_hand:
        if not path.is_file():
            raise UserError(f"the archive {path} does not exist")
        if path.name not in names and (len(names), len(by_hand)) != (1, 1):
            raise UserError(f"{path.name} is none of this dataset's archives: {', '.join(names)}")
    return {path.name if path.name in names else names[0]: path for path in by_hand}


def _download(archive: Archive, source: Source, work: Path, mirror: str | None) -> Path:
    import gdown

    problems = []
    for url in [*([f"{mirror.rstrip('/')}/{archive.name}"] if mirror else []), *archive.urls]:
        # Mirrors pack the same data differently, so one's partial file must not be continued from another.
        path = work / f"{digest(url)}-{archive.name}"
        try:
            if not path.exists():
                gdown.download(url, str(path), resume=True, use_cookies=False, timeout=_TIMEOUT_SECONDS)
            _verify(path, archive, source)
        except (UserError, OSError, gdown.exceptions.DownloadError) as error:
            path.unlink(missing_ok=True)
            problems.append(f"{url}: {' '.join(str(error).split())}")
            log.warning("%s", problems[-1])
        else:
            return path
    tried = (
        f"could not download {archive.name} ({'; '.join(problems)})"
        if problems
        else f"{archive.name} has no public link"
    )
    raise UserError(f"{tried}. Get it by hand and pass it with --archive")


def _verify(path: Path, archive: Archive, source: Source) -> None:
    if source.unpack and not (tarfile.is_tarfile(path) or zipfile.is_zipfile(path)):
        raise UserError(f"{path.name} is not a whole zip or tar archive; it may be an error page")
    if archive.checksum:
        algorithm, expected = archive.checksum.split(":")
        if (found := file_checksum(path, algorithm)) != expected:
            raise UserError(f"the {algorithm} of {path.name} is {found}, not {expected}")


def _unpack(path: Path, folder: Path) -> None:
    """Tar's data filter refuses members that would land outside the folder; zipfile strips such paths."""
    log.info("Unpacking %s", path.name)
    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                tar.extractall(folder, filter="data")
        else:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(folder).free:
                    raise UserError(f"{path.name} would not fit on the disk of {folder.parents[2]}")
                archive.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"cannot unpack {path}: {error}") from None


def _check_layout(source: Source, staged: Path) -> None:
    """Catches the wrong archive. The renditions of ImageNet have checksums, and cannot be read without it."""
    if source.marker and not any(staged.rglob(source.marker)):
        raise UserError(f"the archive does not hold {source.folder}: it has no {source.marker}")
    dataset = source.dataset and open_dataset(DatasetRef(name=source.dataset, data_dir=str(staged), cache_dir=""))
    if isinstance(dataset, ImageFolder) and not dataset.test_domain:
        try:
            dataset.list_files([])
        except UserError:
            raise UserError(f"the archive does not hold {dataset.name}: {', '.join(dataset.domain_names)}") from None


def _unwrapped(staged: Path, source: Source) -> Path:
    """Most archives wrap everything in one folder, such as PACS's `kfold`."""
    children = layouts.subfolders(staged)
    is_wrapped = not source.arrange and len(children) == 1 and all(path.is_dir() for path in staged.iterdir())
    return children[0] if is_wrapped else staged
