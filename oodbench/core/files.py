"""Writing files whole: a reader sees the old content or the new, whenever the writer dies.

Each writer has scratch of its own and ends with a rename, so several may write one path without a lock.
"""

import errno
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from oodbench.core.scratch import new_scratch, remove_abandoned
from oodbench.core.scratch import remove_scratch as remove_scratch


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, a file or a folder, if the block succeeds.

    It lies in a folder of its own, which also catches the temporary files that libraries put beside it.
    A folder that is replaced is missing for an instant, but never partial.
    """
    workspace = _scratch_beside(path)
    workspace.mkdir()
    held = os.open(workspace, os.O_RDONLY)
    try:
        yield (written := workspace / "new")
        status, is_folder = os.fstat(held), written.is_dir()
        for part in written.rglob("*") if is_folder else [written]:
            # A new folder's mode shows the umask, which cannot be read without changing it for all threads.
            _settle(part, file_mode=status.st_mode & 0o666)
        if not os.path.samestat(status, workspace.stat()):
            raise FileNotFoundError(errno.ENOENT, "its scratch was deleted while it was written", str(path))
        if is_folder:
            _replace_folder(written, path)
        else:
            written.replace(path)
    finally:
        os.close(held)
        try:
            workspace.rmdir()
        except OSError:
            shutil.rmtree(workspace, ignore_errors=True)


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    _tidy_once(path.parent)
    return new_scratch(path.parent)


@lru_cache(maxsize=4096)
def _tidy_once(folder: Path) -> None:
    """Listing a large folder at every write would cost more than the writes."""
    remove_abandoned(folder, recursive=False)


def _settle(path: Path, file_mode: int) -> None:
    """Flush it to the disk, and give a file the usual mode: safetensors makes its own private."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and stat.S_IMODE(mode) != file_mode:
            with suppress(OSError):  # Some file systems have no modes.
                os.fchmod(descriptor, file_mode)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace_folder(written: Path, path: Path) -> None:
    """A rename cannot replace a full folder, so that is moved aside, as often as other writers put one there."""
    while True:
        try:
            written.replace(path)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with suppress(FileNotFoundError):
            path.rename(new_scratch(written.parent))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def safe_name(text: str) -> str:
    """A user's name as one component of a path."""
    return re.sub(r"[^\w+-]+", "_", text)


def write_text(path: Path, text: str) -> None:
    """As `whole`, without the cost of a folder: tiny jobs spend much of their time here."""
    scratch = _scratch_beside(path)
    try:
        with scratch.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
