"""Add the driver's libraries to the image's ld.so.cache, where programs such as Triton look for them.

The file is replaced as ldconfig would replace it. One that was mounted over would make ldconfig fail.
"""

import errno
import fcntl
import os
import time
from contextlib import suppress

from devhook.container.holder import Holder
from devhook.container.libraries import read_cache
from devhook.linux.cache_writer import with_libraries
from devhook.linux.image import CACHE, MAX_CACHE
from devhook.linux.loader_formats import Damaged
from devhook.linux.rooted import Place, Root, fd_path, same_mount

_LOCK_TRIES, _LOCK_PAUSE = 50, 0.01


def add_to_cache(root: Root, holder: Holder, libraries: list[tuple[str, bool]]) -> None:
    """Each library is its path, and whether it is a 32-bit one."""
    if not (root.stat(CACHE) or (root.stat("/etc") and root.stat("/sbin/ldconfig"))):
        return  # Nothing there could list it, and the loader needs no cache for its own directory.
    with root.open("/etc") as etc:
        lock = os.open(fd_path(etc.fd), os.O_RDONLY | os.O_DIRECTORY)
        try:
            _wait_for(lock)
            old = _sound_cache(root)
            if (new := with_libraries(old, libraries)) != old:
                _put_in_place(root, holder, etc, new)
        except Damaged as fault:
            raise OSError(errno.EINVAL, f"it {fault}", CACHE) from None
        finally:
            os.close(lock)


def _wait_for(lock: int) -> None:
    """Starts that share a root take turns. A container that keeps the lock delays them only a little."""
    for _ in range(_LOCK_TRIES):
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE)
        except OSError:
            return None  # This file system has no locks.
    return None


def _sound_cache(root: Root) -> bytes:
    cache = read_cache(root)
    if len(cache) > MAX_CACHE:
        raise Damaged("is too large")
    return cache


def _put_in_place(root: Root, holder: Holder, etc: Place, cache: bytes) -> None:
    """A link, or anything else at the cache's path, is replaced and not followed."""
    name = os.path.basename(CACHE)
    if same_mount(etc.fd, root.fd):
        temporary = f".{name}.{os.urandom(6).hex()}"
        try:
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=etc.fd), "wb"
            ) as file:
                file.write(cache)
            os.rename(temporary, name, src_dir_fd=etc.fd, dst_dir_fd=etc.fd)
            return
        except OSError:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=etc.fd)
    # It is on a volume, or cannot be written, so ldconfig is not to replace it either.
    holder.write(name, cache)
    holder.mount_over(name, etc, name)
