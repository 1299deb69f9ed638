"""The limits that a container or a scheduler has put on this process, under version 1 or 2 of Linux's cgroups."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def memory_limit() -> float:
    """In bytes. Infinite where there is none."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return min((limit for group in _groups("memory") for limit in _numbers(group, *names)), default=math.inf)


def core_limit() -> float:
    quotas = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=math.inf)


def _numbers(group: Path, *names: str) -> list[int]:
    """No limit is written as `max` or -1, which are left out."""
    words = []
    for name in names:
        with suppress(OSError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdigit()]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those around it, whose limits bind it too."""
    if not (PROCESS / "cgroup").exists():
        return
    memberships = [line.split(":", 2) for line in (PROCESS / "cgroup").read_text().splitlines()]
    # Version 2 has one group for all controllers, and lists it under no name.
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in (PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        (mounted_group, folder), (kind, _, options) = fields[3:5], fields[-3:]
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = paths.get("" if kind == "cgroup2" else controller, PurePosixPath())
            # A container may have only its own part of the tree mounted.
            below = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
            yield from (Path(folder, part) for part in (below, *below.parents))
