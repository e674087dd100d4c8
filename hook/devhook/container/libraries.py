"""The driver's files, put where the image's loader looks without a cache.

They are mounted on a tmpfs and linked to. An empty mount point named like a library would outlive the
container and break the next start from the same root; a dangling link is as good as no file.
"""

import errno
import os
import stat

from devhook.linux.files import read_bytes
from devhook.linux.loader_formats import TRIPLETS
from devhook.linux.rooted import Place, Root, bind, fd_path, make_mount_point, make_read_only, same_mount
from devhook.model.device import HostFile

HOLDER = "/.devhook-driver"


def add_files(root: Root, files: list[HostFile], label: str) -> None:
    with root.open(HOLDER, create_on=root.fd) as place:
        if len(place.trail) != 2 or f"/{place.name}" != HOLDER:
            raise OSError(errno.ELOOP, "the image has a link here", HOLDER)
        root.cover(place, label)
    with root.open(HOLDER) as holder:
        if same_mount(holder.fd, root.fd) or len(holder.trail) != 2:
            raise OSError(errno.ELOOP, "it was moved while being mounted", HOLDER)
        for file in files:
            make_mount_point(holder.fd, file.names[0])
            bind(file.source, holder.fd, file.names[0], read_only=True)
            # Nodes that share a root can have different drivers, so the root's links must name no version.
            for alias in file.names[1:]:
                os.symlink(file.names[0], alias, dir_fd=holder.fd)
        make_read_only(holder.fd)
    _cover_cached_copies(root, files)
    libraries = _library_directory(root)
    for file in files:
        with root.open("/usr/bin" if file.is_program else libraries, create_on=root.fd) as directory:
            for name in file.names:
                _provide(root, directory, name, file)


def _cover_cached_copies(root: Root, files: list[HostFile]) -> None:
    """The loader tries what the image's ld.so.cache names first, wherever that is."""
    by_name = {name: file for file in files for name in file.names}
    for path in _cached_paths(root):
        file = by_name.get(path.rpartition("/")[2])
        if file and (copy := root.find(path)):
            with copy:
                # A newer copy is there for forward compatibility, and works with this driver.
                is_newer = _is_copy(copy, file) and _version(copy.name) > _version(file.names[0])
                if stat.S_ISREG(os.fstat(copy.fd).st_mode) and not is_newer:
                    _cover(root, copy, file)


def _cached_paths(root: Root) -> set[str]:
    """Whichever of its formats the cache has, its paths are C strings."""
    if cache := root.find("/etc/ld.so.cache"):
        with cache:
            if stat.S_ISREG(os.fstat(cache.fd).st_mode):
                return {
                    os.fsdecode(text)
                    for text in read_bytes(fd_path(cache.fd)).split(b"\0")
                    if text[:1] == b"/"
                }
    return set()


def _version(name: str) -> int:
    branch = name.partition(".so.")[2].partition(".")[0]
    return int(branch) if branch.isdecimal() else 0


def _is_copy(found: Place, file: HostFile) -> bool:
    return found.name.partition(".so")[0] == file.names[0].partition(".so")[0]


def _cover(root: Root, found: Place, file: HostFile) -> None:
    """The image's own copy is for some other driver. It is covered, and left unchanged."""
    if os.path.samestat(os.fstat(found.fd), os.stat(file.source)):
        return
    if _is_copy(found, file):
        root.isolate(found)
        bind(file.source, found.trail[-2], found.name, read_only=True)
        return
    # A link to something else, such as /bin/true, which has other uses. Only the link is covered.
    above, _, name = found.path.rpartition("/")
    with root.open(above) as directory:
        root.isolate(directory)
        bind(file.source, directory.fd, name, read_only=True, over_link=True)


def _library_directory(root: Root) -> str:
    """The loader always searches the directory of its own libc."""
    candidates = [f"{top}/{triplet}" for top in ("/usr/lib", "/lib") for triplet in TRIPLETS]
    candidates += ["/usr/lib64", "/lib64", "/usr/lib", "/lib"]
    native = [
        c for c in candidates if "-linux-" not in c or os.uname().machine.replace("ppc", "powerpc") in c
    ]
    # musl has no libc.so.6, and searches /usr/lib.
    return next((directory for directory in native if root.stat(f"{directory}/libc.so.6")), "/usr/lib")


def _provide(root: Root, directory: Place, name: str, file: HostFile) -> None:
    path, target = f"{directory.path}/{name}", f"{HOLDER}/{name}"
    if existing := root.find(path):
        with existing:
            if not stat.S_ISREG(os.fstat(existing.fd).st_mode):
                raise OSError(errno.EEXIST, "the image has something here that is not a file", path)
            _cover(root, existing, file)
        return
    if not same_mount(directory.fd, root.fd):
        raise OSError(errno.EXDEV, "it is on a volume, which devhook does not write to", directory.path)
    try:
        os.symlink(target, name, dir_fd=directory.fd)
    except FileExistsError:
        # The image's dangling link, or that of a start which shares this root.
        root.isolate(directory)
        bind(file.source, directory.fd, name, read_only=True, over_link=True)
