"""The control groups whose limits bind this process."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Its own and each above it, with their version. A container may see only the topmost."""
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, version = (controller, 1) if controllers else ("", 2)
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            yield root / "sys/fs/cgroup" / mount / group, version


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
