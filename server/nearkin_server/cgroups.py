"""The limits that Linux control groups put on this process."""

import math
from collections.abc import Iterator
from pathlib import Path


def directories(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's cgroup and those above it, in versions 1 and 2. A limit on any applies.

    A container sees its limit at the top of the tree, but systemd sets one on a unit or a slice.
    """
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            tree = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / controller
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            yield tree / level.relative_to("/")


def cpu_quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the tightest quota allows; infinite if there is none."""
    least = math.inf
    for directory in directories("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            files = [directory / name for name in names]
            if all(file.exists() for file in files):
                quota, period = " ".join(file.read_text() for file in files).split()
                if quota.isdecimal():  # No quota is written as "max" or -1.
                    least = min(least, int(quota) / int(period))
    return least
