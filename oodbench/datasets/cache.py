"""A domain's images at a fixed size: decoded once into a shared file, or streamed where that would not fit.

Both ways give the same pixels.
"""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from oodbench.compute import interruption
from oodbench.compute.machine import available_cores, memory_bytes
from oodbench.core.files import whole, write_text
from oodbench.core.scratch import remove_abandoned
from oodbench.datasets.base import Contents, Dataset, Domain
from oodbench.datasets.reading.decoding import resize

MAX_LOADER_THREADS = 16
_IMAGES_PER_CHUNK = 256


class Images(Protocol):
    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray:
        """Uint8 [len(indices), side, side, channels]."""


def augmentation_side(domain: Domain, image_size: int) -> int:
    """Room for the crop to zoom in, but no more than the domain's own images have."""
    return max(image_size, min(image_size * 8 // 7, int(domain.sizes.max())))


def fits(view_bytes: int, free_disk: float) -> bool:
    """Runs read two sizes at random, so both should stay in the page cache with room to spare."""
    return 3 * view_bytes <= min(memory_bytes(), free_disk)


def is_writable(folder: Path) -> bool:
    """Makes the folder. A colleague's cache may be read-only; what it lacks is then read from the data."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return os.access(folder, os.W_OK)


@contextmanager
def filling(lock: Path, paths: Sequence[Path]) -> Iterator[dict[Path, BinaryIO]]:
    """An open file for each path that is still missing.

    The lock only spares work: on some file systems it does not reach other nodes.
    """
    with FileLock(lock), ExitStack() as stack:
        yield {path: stack.enter_context(_written_once(path)) for path in paths if not path.exists()}


class _Overtaken(Exception):
    pass


@contextmanager
def _written_once(path: Path) -> Iterator[BinaryIO]:
    """Replacing the file that another node wrote meanwhile would, on NFS, break that node's memory map."""
    with suppress(_Overtaken), whole(path) as scratch:
        with scratch.open("wb") as file:
            yield file
        if path.exists():
            raise _Overtaken


class ImageCache:
    def __init__(self, dataset: Dataset, contents: Contents) -> None:
        self._folder = Path(dataset.ref.cache_dir, "images")
        self._is_writable = is_writable(self._folder)
        if self._is_writable:
            remove_abandoned(self._folder)
        self._channels = dataset.channels
        self._image_size = dataset.image_size
        self._n_images = sum(map(len, contents.domains))
        # Pillow decodes outside the interpreter lock. Threads also never receive SLURM's signals.
        self._n_threads = min(available_cores(), MAX_LOADER_THREADS)
        self._loaders = ThreadPoolExecutor(self._n_threads, "loader")

    def images(self, domain: Domain, side: int) -> Images:
        path = self._path(domain, side)
        if not path.exists() and self._fits(side):
            self._store(domain, [side])
        return np.load(path, mmap_mode="r") if path.exists() else _Stream(self, domain, side)

    def prepare(self, domain: Domain, sides: Sequence[int]) -> None:
        """Decode every image once, so that a bad one is named before any training."""
        fitting = [side for side in set(sides) if self._path(domain, side).exists() or self._fits(side)]
        checked = self._folder / f"{domain.fingerprint}.readable"
        if fitting:
            self._store(domain, fitting)
        elif not checked.exists():
            for _ in self._decode_all(domain, []):
                pass
            if self._is_writable:
                write_text(checked, "")

    def read(self, domain: Domain, indices: np.ndarray, sides: Sequence[int]) -> list[np.ndarray]:
        """Stores nothing, but uses what is stored."""
        paths = [self._path(domain, side) for side in sides]
        if all(path.exists() for path in paths):
            return [np.load(path, mmap_mode="r")[indices] for path in paths]
        return self.decode(domain, indices, sides)

    def decode(self, domain: Domain, indices: np.ndarray, sides: Sequence[int]) -> list[np.ndarray]:
        views = [np.empty((len(indices), side, side, self._channels), np.uint8) for side in sides]

        def fill(first: int) -> None:
            for row in range(first, len(indices), self._n_threads):
                pixels = domain.read(int(indices[row]))
                for view, side in zip(views, sides, strict=True):
                    view[row] = resize(pixels, side)

        list(self._loaders.map(fill, range(self._n_threads)))
        return views

    def _path(self, domain: Domain, side: int) -> Path:
        # The image size is in the name because it sets how far large JPEGs are reduced on decoding.
        return self._folder / f"{domain.fingerprint}-{self._image_size}-{side}.npy"

    def _fits(self, side: int) -> bool:
        view_bytes = self._n_images * side * side * self._channels
        return self._is_writable and fits(view_bytes, shutil.disk_usage(self._folder).free)

    def _store(self, domain: Domain, sides: Sequence[int]) -> None:
        side_of = {self._path(domain, side): side for side in sides}
        if all(path.exists() for path in side_of):
            return
        with filling(self._folder / f"{domain.fingerprint}.lock", list(side_of)) as files:
            # Plain writes report a full disk; writing through a memory map would crash.
            for path, file in files.items():
                shape = (len(domain), side_of[path], side_of[path], self._channels)
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for views in self._decode_all(domain, [side_of[path] for path in files]) if files else ():
                for file, view in zip(files.values(), views, strict=True):
                    file.write(view.data)

    def _decode_all(self, domain: Domain, sides: Sequence[int]) -> Iterator[list[np.ndarray]]:
        chunk = _IMAGES_PER_CHUNK
        for start in tqdm(range(0, len(domain), chunk), f"Decoding {domain.name}", leave=False, disable=None):
            interruption.check()
            yield self.decode(domain, np.arange(start, min(start + chunk, len(domain))), sides)


class _Stream:
    def __init__(self, cache: ImageCache, domain: Domain, side: int) -> None:
        self._cache, self._domain, self._side = cache, domain, side

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._cache.decode(self._domain, indices, [self._side])[0]
