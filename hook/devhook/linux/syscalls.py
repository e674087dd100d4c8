"""System calls that Python lacks, at least when built for glibc 2.17, or has only in a slow module."""

import ctypes
import os
import struct
import sys

MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE, MS_SLAVE = 1 << 5, 1 << 12, 1 << 14, 1 << 18, 1 << 19
CLONE_FS, CLONE_NEWNS, CLONE_NEWCGROUP = 0x200, 0x20000, 0x2000000
CAP_DAC_OVERRIDE, CAP_IPC_LOCK = 1, 14
PR_SET_PDEATHSIG, PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 24, 36, 38

_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_AT_FDCWD, _MNT_DETACH = -100, 2
# No crossing of mounts, no symbolic links, and only beneath.
_RESOLVE_PLAINLY = 0x01 | 0x04 | 0x08
# No link of /proc's that jumps, and the directory as the root.
_IN_ROOT = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, 0x02 | 0x10), ctypes.c_size_t(24)
_AF_UNIX, _SOCK_DGRAM, _MSG_DONTWAIT = 1, 2, 0x40
# Changed attributes, moved from, moved to, created, deleted.
_IN_ENTRY_CHANGE = 0x4 | 0x40 | 0x80 | 0x100 | 0x200
_IN_CLOSE_WRITE = 0x8
_CLONE_INTO_CGROUP, _SIGCHLD = 1 << 33, 17
_CAPABILITY_VERSION_3 = 0x20080522
_PIDFD_OPEN, _CLONE3, _OPENAT2, _PIDFD_GETFD = 434, 435, 437, 438  # On every architecture.
# glibc has had a function for it only since 2.27.
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, subject: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = source.encode(*_NAMES) or None, target.encode(*_NAMES), kind.encode() or None
    if libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None):
        checked(-1, "mount")


def detach(target: str) -> None:
    checked(libc.umount2(target.encode(*_NAMES), _MNT_DETACH), "umount")


def pivot_here() -> None:
    """Makes the working directory the root of the mount namespace, and lets go of the old one."""
    checked(libc.pivot_root(b".", b"."), "pivot_root")
    detach(".")
    os.chdir("/")


def prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def open_plainly(directory: int, path: str, flags: int) -> int:
    """Opens what is below a directory by way of no link and no other mount, or returns -1."""
    how = struct.pack("=QQQ", flags | os.O_CLOEXEC, 0, _RESOLVE_PLAINLY)
    fd: int = libc.syscall(_OPENAT2, directory, path.encode(*_NAMES), how, ctypes.c_size_t(len(how)))
    return fd


def open_in_root(root: int, path: bytes) -> int:
    """Returns an O_PATH descriptor, or minus the errno. From Linux 5.6."""
    fd: int = libc.syscall(_OPENAT2, root, path, *_IN_ROOT)
    return fd if fd >= 0 else -ctypes.get_errno()


def setns(fd: int) -> None:
    checked(libc.setns(fd, 0), "setns")


def unshare(flags: int) -> None:
    checked(libc.unshare(flags), "unshare")


def access(path: str, mode: int, dir_fd: int = _AT_FDCWD) -> int:
    """The errno that os.access throws away, or 0."""
    return 0 if libc.faccessat(dir_fd, path.encode(*_NAMES), mode, 0) == 0 else ctypes.get_errno()


def set_file_ids(uid: int, gid: int) -> None:
    libc.setfsgid(ctypes.c_uint(gid))
    libc.setfsuid(ctypes.c_uint(uid))


def capset(mask: int) -> None:
    """Keep only these of the first 32 capabilities."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    checked(libc.capset(header, (ctypes.c_uint32 * 6)(mask, mask)), "capset")


def memfd_create(name: str) -> int:
    """A file in memory, which stays open across an exec."""
    number = ctypes.c_long(_MEMFD_CREATE[os.uname().machine])
    return checked(libc.syscall(number, name.encode(), ctypes.c_long(0)), "memfd_create")


def fork_into_cgroup(directory: int) -> int:
    """From Linux 5.7. No fork handler runs, so this is only for a process that has one thread."""
    # struct clone_args: the flags come first, the exit signal fifth, and the cgroup last.
    arguments = (ctypes.c_uint64 * 11)(_CLONE_INTO_CGROUP, 0, 0, 0, _SIGCHLD, 0, 0, 0, 0, 0, directory)
    return checked(
        libc.syscall(ctypes.c_long(_CLONE3), arguments, ctypes.c_size_t(ctypes.sizeof(arguments))), "clone3"
    )


def pidfd_open(pid: int) -> int:
    return checked(libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))), "pidfd_open")


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return checked(libc.syscall(*map(ctypes.c_long, (_PIDFD_GETFD, pidfd, fd, 0))), "pidfd_getfd")


def inotify_init() -> int:
    return checked(libc.inotify_init1(os.O_CLOEXEC), "inotify")


def inotify_watch(fd: int, directory: str, with_writes: bool) -> None:
    mask = _IN_ENTRY_CHANGE | (_IN_CLOSE_WRITE if with_writes else 0)
    checked(libc.inotify_add_watch(fd, os.fsencode(directory), mask), directory)


def send_datagram(path: str, data: bytes) -> None:
    """To a Unix socket, without waiting for room in its queue."""
    address = bytes(ctypes.c_ushort(_AF_UNIX)) + os.fsencode(path)
    fd = checked(libc.socket(_AF_UNIX, _SOCK_DGRAM | os.O_CLOEXEC, 0), path)
    try:
        checked(libc.sendto(fd, data, ctypes.c_size_t(len(data)), _MSG_DONTWAIT, address, len(address)), path)
    finally:
        os.close(fd)
