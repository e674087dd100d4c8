"""Who may open a file that stands in for another: never more people than may open that one."""

import errno
import os
import stat
from contextlib import suppress

_ACL = "system.posix_acl_access"
_ORDINARY = 0o644


def take_permissions(fd: int, model: str, mode: int | None) -> None:
    """A link is no model, since whoever may write to its directory chooses where it leads."""
    try:
        found = os.lstat(model)
    except FileNotFoundError:
        found = None
    if found is None or not stat.S_ISREG(found.st_mode):
        os.fchmod(fd, _ORDINARY if mode is None else mode)
        return
    mode = stat.S_IMODE(found.st_mode) if mode is None else mode
    ours = os.fstat(fd)
    if ours.st_gid != found.st_gid:
        _give(fd, -1, found.st_gid)
    if ours.st_uid != found.st_uid:
        _give(fd, found.st_uid, -1)
    theirs = _attributes(model)
    with suppress(OSError):
        os.removexattr(fd, _ACL)  # The directory may have handed one down.
    for name, value in theirs.items():
        with suppress(OSError):
            os.setxattr(fd, name, value)
    if os.fstat(fd).st_gid != found.st_gid or (_ACL in theirs and _ACL not in _attributes(fd)):
        mode &= ~0o070 | (mode & 0o007) << 3  # The group's bits would be for other people now.
    os.fchmod(fd, mode)


def _give(fd: int, uid: int, gid: int) -> None:
    try:
        os.fchown(fd, uid, gid)
    except OSError as error:
        # Only root gives files away, and only to those whom its user namespace knows.
        if error.errno not in (errno.EPERM, errno.EINVAL):
            raise


def _attributes(file: str | int) -> dict[str, bytes]:
    """Without those that sign a file's content. An ACL that cannot be read is not taken for none."""
    found = {}
    try:
        for name in set(os.listxattr(file)) - {"security.ima", "security.evm"}:
            with suppress(PermissionError):  # Anyone may read an ACL, but not every other kind.
                found[name] = os.getxattr(file, name)
    except OSError as error:
        # Its file system has none, or another writer has just removed the file.
        if error.errno not in (errno.ENOTSUP, errno.ENOENT):
            raise
    return found
