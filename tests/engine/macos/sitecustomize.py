"""On the path of a Python process, this hides from Sapwood what macOS lacks."""

import fcntl
import mmap
import os
import select
import socket
import sys
from pathlib import Path

LACKING = {
    os: "sched_ memfd_ eventfd pidfd_ pipe2 posix_fa fdatasync splice copy_file_range getxattr "
    "O_DIRECT O_TMPFILE O_PATH O_NOATIME getrandom",
    mmap: "MAP_POPULATE MAP_STACK MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_REMOVE MADV_DONTFORK",
    fcntl: "F_SETSIG F_SETPIPE_SZ F_ADD_SEALS",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK TCP_CORK SO_PEERCRED SOCK_CLOEXEC MSG_MORE",
    select: "epoll",
}
for module, starts in LACKING.items():
    for name in dir(module):
        if name.startswith(tuple(starts.split())) and name != "O_DIRECTORY":
            delattr(module, name)
sys.modules["triton"] = None


def asker():
    """The package that calls, perhaps through the standard library."""
    frame = sys._getframe(2)
    while frame and (name := frame.f_globals.get("__package__") or "").split(".")[0] in (
        "",
        *sys.stdlib_module_names,
    ):
        frame = frame.f_back
    return name


def hide_files(event, arguments):
    """Libraries have code of their own for macOS, and still need these here."""
    is_linuxs = event == "open" and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm"))
    if is_linuxs and asker().startswith("sapwood"):
        raise FileNotFoundError(arguments[0])


class Platform(str):
    def __eq__(self, other):
        return other == ("darwin" if asker().startswith("sapwood") else str(self))

    __hash__ = str.__hash__


sys.addaudithook(hide_files)
sys.platform = Platform(sys.platform)
Path(os.environ["SAPWOOD_TEST_STARTED"], str(os.getpid())).touch()
