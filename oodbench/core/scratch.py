"""Naming the scratch that a file is written to, and deleting what killed writers left."""

import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_NAME = re.compile(r"\.oodbench-(?P<machine>[0-9a-f]{12})-(?P<pid>\d{1,9})-[0-9a-f]{12}\.part")
_OTHER_NAMES = re.compile(r"\.tmp[0-9A-Za-z]{6}|\..+\.part")
"""safetensors' own temporary files, and the scratch in folders of format 1."""
_ABANDONED_SECONDS = 7 * 24 * 3600
"""Another machine's process cannot be looked up. A week outlasts a suspended job and any clock's error."""


def new_scratch(folder: Path) -> Path:
    """A hidden name that no other writer has, and that says which process it belongs to."""
    return folder / f".oodbench-{process_space()}-{os.getpid()}-{secrets.token_hex(6)}.part"


def remove_scratch(folder: Path) -> None:
    """Delete all scratch below a folder that has no other writer, such as a job's under its lock."""
    for path in _hidden_in(folder, recursive=True):
        if _NAME.fullmatch(path.name) or _OTHER_NAMES.fullmatch(path.name):
            _discard(path)


def remove_abandoned(folder: Path, recursive: bool = True) -> None:
    """Delete only dead writers' scratch, in a folder that others may be writing to."""
    for path in _hidden_in(folder, recursive):
        if owner := _NAME.fullmatch(path.name):
            with suppress(OSError):  # Its writer has just finished, or it is another user's.
                if _has_ended(int(owner["pid"])) if owner["machine"] == process_space() else _is_stale(path):
                    _discard(path)


def _hidden_in(folder: Path, recursive: bool) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in folders + files if name.startswith("."))
        folders[:] = [name for name in folders if recursive and not name.startswith(".")]


def _discard(path: Path) -> None:
    """A folder is renamed first, so that nobody can put it in place half deleted."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path.rename(new_scratch(path.parent)), ignore_errors=True)
        else:
            path.unlink()


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return True
    return False


def _is_stale(path: Path) -> bool:
    last_write = max(part.lstat().st_mtime for part in [path, *path.rglob("*")])
    return time.time() - last_write > _ABANDONED_SECONDS


@cache
def process_space() -> str:
    """Equal for two processes only if they see the same process ids. Containers can share a host name."""
    identity = os.uname().nodename
    with suppress(OSError):  # Only Linux has these.
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(identity.encode()).hexdigest()[:12]
