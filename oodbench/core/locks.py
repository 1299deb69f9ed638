"""A lock that holds across the nodes of a cluster.

`flock` is freed however its holder ends, but GPFS, BeeGFS and some Lustre mounts keep it within one node. So the
holder also keeps a claim fresh: an empty file beside the lock, named after its node, that other nodes look for.
"""

import hashlib
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

CLAIM_SECONDS = 120
"""A claim that has not been renewed for this long is a dead process's."""
_RENEWAL_SECONDS = 10


@contextmanager
def holding(path: Path, wait_seconds: float = float("inf")) -> Iterator[None]:
    """Raises filelock's `Timeout` if another process still has the lock after `wait_seconds`."""
    deadline = time.monotonic() + wait_seconds
    claim = path.with_name(f"{path.name}@{_node()}")
    with FileLock(path).acquire(timeout=-1 if wait_seconds == float("inf") else wait_seconds):
        released = threading.Event()
        try:
            while not _stake(claim, path):
                if time.monotonic() >= deadline:
                    raise Timeout(str(path))
                # Two nodes that claim at once both withdraw, so they must not come back together.
                time.sleep(0.1 + secrets.randbelow(400) / 1000)
            threading.Thread(target=_renew, args=(claim, released), daemon=True).start()
            yield
        finally:
            released.set()
            claim.unlink(missing_ok=True)


def is_held(path: Path) -> bool:
    try:
        with FileLock(path).acquire(blocking=False):
            pass
    except Timeout:
        return True
    except OSError:
        pass  # A read-only view of the folder.
    return is_held_elsewhere(path)


def is_held_elsewhere(path: Path) -> bool:
    return any(time.time() - renewed < CLAIM_SECONDS for renewed in _other_claims(path).values())


def _stake(claim: Path, path: Path) -> bool:
    """Claim first and look second: of two nodes that do so, at least one sees the other."""
    now = time.time()
    with suppress(OSError):  # On a full disk, deleting must still work.
        claim.touch()
        now = claim.stat().st_mtime  # The file system's clock, which also dates the other claims.
    others = _other_claims(path)
    if any(now - renewed < CLAIM_SECONDS for renewed in others.values()):
        claim.unlink(missing_ok=True)
        return False
    for lapsed in others:
        lapsed.unlink(missing_ok=True)
    return True


def _renew(claim: Path, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SECONDS):
        with suppress(OSError):
            os.utime(claim)


def _other_claims(path: Path) -> dict[Path, float]:
    """When each was last renewed. On this node `flock` has the last word."""
    claims = {}
    for claim in path.parent.glob(f"{path.name}@*"):
        if claim.name.partition("@")[2] != _node():
            with suppress(FileNotFoundError):
                claims[claim] = claim.stat().st_mtime
    return claims


@cache
def _node() -> str:
    """Containers on one kernel share its locks, whatever their host names."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return hashlib.sha256(boot.read_bytes() if boot.exists() else os.uname().nodename.encode()).hexdigest()[:12]
