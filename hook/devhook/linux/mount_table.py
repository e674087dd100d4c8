"""What a process's table of mounts says."""

import os

from devhook.linux.files import read_bytes

# A Kubernetes node can have tens of thousands of mounts.
_MAX_BYTES = 1 << 30


def private_tmpfs(pid: int, rootfs: str) -> set[int]:
    """The st_dev of each tmpfs that was made under a root which has not been entered yet.

    The host's mounts are still in the table, and come first, so one that is bound from the host is left out.
    """
    top = os.fsencode(os.path.realpath(rootfs)) + b"/"
    for special in b"\\ \t\n":
        top = top.replace(bytes([special]), b"\\%03o" % special)
    is_private: dict[bytes, bool] = {}
    for line in read_bytes(f"/proc/{pid}/mountinfo", _MAX_BYTES).split(b"\n"):
        if b" - tmpfs " in line:
            _, _, numbers, source, target, _ = line.split(b" ", 5)
            is_private.setdefault(numbers, source == b"/" and target.startswith(top))
    return {os.makedev(*map(int, numbers.split(b":"))) for numbers, ours in is_private.items() if ours}


def file_system_of(path: str) -> str:
    """Its type, such as ext4, or "" if that cannot be told."""
    device = os.stat(path).st_dev
    numbers = b"%d:%d" % (os.major(device), os.minor(device))
    rows = (line.split(b" ") for line in read_bytes("/proc/self/mountinfo", _MAX_BYTES).splitlines())
    return next((row[row.index(b"-") + 1].decode() for row in rows if row[2] == numbers), "")
