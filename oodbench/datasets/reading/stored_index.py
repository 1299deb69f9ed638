"""What is known of each file without decoding it again: its size in pixels, its checksum and its brightest value."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from tqdm import tqdm

from oodbench.compute import interruption
from oodbench.compute.machine import available_cores
from oodbench.core.errors import UserError
from oodbench.datasets.cache import filling, is_writable
from oodbench.datasets.reading.decoding import decode, read_header

_FILES_PER_TASK = 256
_ENTRY = np.dtype([("size", "<i4", 2), ("checksum", "V16"), ("brightest", "<i4")])


class IndexedFiles:
    """One domain's. They are read again only when a size or a date changes."""

    def __init__(self, name: str, paths: Sequence[str], cache_dir: Path) -> None:
        self._paths = paths
        try:
            self._stamps = np.array([_stamp(os.stat(path)) for path in paths], np.int64)
            self.entries = self._stored_entries(name, cache_dir / "index")
        except OSError as error:
            if error.filename not in paths:
                raise
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None

    def pixels(self, image: int, image_size: int, bit_depth: int) -> np.ndarray:
        path = self._paths[image]
        with open(path, "rb") as file:
            # Otherwise new pixels could be cached or scored under the old fingerprint.
            if _stamp(os.fstat(file.fileno())) != tuple(self._stamps[image]):
                raise UserError(f"{path} changed after it was indexed; launch again")
            return decode(file.read(), path, image_size, bit_depth)

    def _stored_entries(self, name: str, folder: Path) -> np.ndarray:
        signature = hashlib.sha256(os.fsencode("\0".join(self._paths)) + self._stamps.tobytes()).hexdigest()[:20]
        path = folder / f"{signature}-files.npy"
        if not path.exists():
            if not is_writable(folder):
                return self._read_entries(name)
            with filling(path.with_suffix(".lock"), [path]) as files:
                for file in files.values():
                    np.save(file, self._read_entries(name))
        return np.load(path)

    def _read_entries(self, name: str) -> np.ndarray:
        tasks = list(batched(self._paths, _FILES_PER_TASK, strict=False))
        with ThreadPoolExecutor(available_cores()) as pool:
            done = tqdm(pool.map(_entries, tasks), f"Indexing {name}", len(tasks), leave=False, disable=None)
            return np.concatenate(list(done))


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _entries(paths: Sequence[str]) -> np.ndarray:
    interruption.check()
    rows = []
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            data = file.read()
        size, brightest = read_header(data, path)
        rows.append((size, hashlib.sha256(data).digest()[:16], brightest))
    return np.array(rows, _ENTRY)
