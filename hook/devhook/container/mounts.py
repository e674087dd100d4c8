"""A plan's nodes and covers, put into a live container's mount namespace."""

import errno
import os
import stat
from contextlib import suppress

from devhook.container.access import Access
from devhook.linux.rooted import (
    Place,
    Root,
    bind,
    fd_path,
    make_mount_point,
    make_read_only,
    open_entry,
    same_mount,
)
from devhook.model.device import Node
from devhook.model.grant import Edits


def apply_mounts(edits: Edits, container: Access) -> list[str]:
    """Returns what went wrong with files that the container can start without."""
    if edits.files:
        # Now, for nothing may be imported from inside the container's namespace.
        from devhook.container.files import add_files

    def inside(root: Root) -> list[str]:
        _add_nodes(root, [node for _, node in edits.nodes], container)
        emptied = [
            path for path, keep in edits.covers.items() if not keep and path.startswith("/sys/devices/")
        ]
        is_done = set(root.empty_quickly("/sys/devices", emptied, container.mount_label))
        for place in filter(None, root.find_each(path for path in edits.covers if path not in is_done)):
            try:
                _cover(root, place, edits.covers[place.path], container.mount_label)
            except OSError as error:
                place.name_in(error)
                raise
        return add_files(root, edits.files, container) if edits.files else []

    return container.change(inside) if edits.nodes or edits.covers or edits.files else []


def _add_nodes(root: Root, nodes: list[Node], container: Access) -> None:
    """What is not ours to write to, or is there already, is left as it is for verification to judge."""
    dev, writable, can_mknod = root.stat("/dev"), container.private_tmpfs, container.can_mknod
    if dev is None:
        return
    if container.own_dev and dev.st_dev not in writable and not all(root.stat(node.path) for node in nodes):
        # A cover is nodev, so only a bound node opens there.
        writable, can_mknod = {*writable, _replace_dev(root, nodes, container.mount_label)}, False
    directories: dict[str, list[Node]] = {}
    for node in nodes:
        directories.setdefault(node.path.rpartition("/")[0], []).append(node)
    with root.open("/dev") as top:
        create_on = top.fd if os.fstat(top.fd).st_dev in writable else None
        for directory, members in directories.items():
            if place := root.find(directory, create_on):
                with place:
                    if os.fstat(place.fd).st_dev in writable:
                        if not can_mknod:
                            root.isolate(place)
                        for node in members:
                            _add_node(place.fd, node, can_mknod)


def _replace_dev(root: Root, nodes: list[Node], label: str) -> int:
    """Cover a /dev that is a directory of the host with a tmpfs of the same entries. Returns its st_dev."""

    def mirror(source: int, path: str) -> None:
        with root.open(path) as copy:
            for name in os.listdir(fd_path(source)):
                with Place(source, f"{path}/{name}") as entry:
                    entry.trail.append(open_entry(source, name))
                    gains_nodes = any(node.path.startswith(f"{entry.path}/") for node in nodes)
                    if gains_nodes and same_mount(entry.fd, source):
                        make_mount_point(copy.fd, name, is_directory=True)
                        mirror(entry.fd, entry.path)
                    else:
                        _carry_over(source, copy.fd, name)

    with root.open("/dev") as borrowed:
        root.cover(borrowed, label)
        with root.open("/dev") as cover:
            if same_mount(cover.fd, borrowed.fd):
                raise OSError(errno.ELOOP, "it was moved while being mounted", "/dev")
            mirror(borrowed.fd, "/dev")
            return os.fstat(cover.fd).st_dev


def _add_node(directory: int, node: Node, can_mknod: bool) -> None:
    try:
        if can_mknod:
            os.mknod(
                node.name, stat.S_IFCHR | node.mode, os.makedev(node.major, node.minor), dir_fd=directory
            )
            os.chown(node.name, node.uid, node.gid, dir_fd=directory, follow_symlinks=False)
        else:
            make_mount_point(directory, node.name)
            bind(node.path, directory, node.name)
    except FileExistsError:
        pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, node.path) from None


def _cover(root: Root, place: Place, keep: set[str], label: str) -> None:
    """Replace a directory with a tmpfs that holds only the entries to keep."""
    directory = place.path
    entries = set(os.listdir(fd_path(place.fd)) if keep else ())
    if keep and entries <= keep:
        return
    kept = sorted(entries & keep)
    # Mounts that the user asks for come later under enroot, and may need a mount point in /dev.
    read_only = directory.startswith("/sys/")
    root.cover(place, label, read_only and not kept)
    if kept:
        with root.open(directory) as cover:
            for name in kept:
                # The place makes an error name the entry. Later steps judge a device that has left.
                with Place(place.fd, f"{directory}/{name}"), suppress(FileNotFoundError):
                    _carry_over(place.fd, cover.fd, name)
            if read_only:
                make_read_only(cover.fd)


def _carry_over(source: int, cover: int, name: str) -> None:
    entry = open_entry(source, name)
    try:
        mode = os.fstat(entry).st_mode
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink("", dir_fd=entry), name, dir_fd=cover)
        else:
            make_mount_point(cover, name, stat.S_ISDIR(mode))
            bind(fd_path(entry), cover, name)
    finally:
        os.close(entry)
