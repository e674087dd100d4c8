"""Slurm's gres.conf, whose order gives each device the id by which Slurm speaks of it.

What cannot be understood raises OSError, as what cannot be read does. A guess would name the wrong device.
"""

from collections.abc import Mapping
from typing import NamedTuple

from devhook.formats.hostlist import has_name, spelled_out
from devhook.host import Host
from devhook.slurm.config import Line, locate, not_understood, read_lines

_FILE_KEYS = {"file", "files", "multiplefiles"}
_OTHER_KEYS = {"autodetect", "cores", "count", "cpus", "flags", "link", "links", "name", "nodename", "type"}


class Resource(NamedTuple):
    """What this node's lines say of one resource."""

    # The files of each id. Only MultipleFiles= gives one several.
    files: list[list[str]]
    # Slurm finds the devices itself, and may then put them in another order.
    is_detected: bool
    # Slurm knows which cores each is near, and so can give each task its own.
    has_cores: bool


def nodes_lines(host: Host, env: Mapping[str, str]) -> tuple[str, str, list[Line]]:
    """Returns the paths of slurm.conf and gres.conf, and the lines of the second that are for this node."""
    (main, path), node = locate(host, "gres.conf", env), env.get("SLURMD_NODENAME", "")
    lines = read_lines(host, path, env) if path else ()
    here = [line for line in lines if has_name(line.get("nodename", node), node)]
    return main, path, sorted(here, key=lambda line: "nodename" in line)  # In slurmd's order.


def is_not_offered(host: Host, main: str, name: str, env: Mapping[str, str]) -> bool:
    """Says whether slurm.conf has this node, without the resource. A dynamic node is not in it."""
    names = (line["nodename"] for line in read_lines(host, main, env, is_strict=False) if "nodename" in line)
    is_listed = any(has_name(each, env["SLURMD_NODENAME"]) for each in names)
    return is_listed and not _nodes_types(host, main, name, env)


def read_resource(host: Host, name: str, env: Mapping[str, str]) -> Resource:
    main, path, here = nodes_lines(host, env)
    own = [line for line in here if line.get("name", "").lower() == name]
    if unknown := {key for line in own for key in line} - _FILE_KEYS - _OTHER_KEYS:
        raise not_understood(path, f"the key {min(unknown)}")
    typed = [(line.get("type", "").lower(), files) for line in own for files in _files(line)]
    if len({kind for kind, _ in typed}) > 1:
        typed = _in_nodes_order(typed, _nodes_types(host, main, name, env), main)
    return Resource(
        [files for _, files in typed],
        any(line.get("autodetect", "off").lower() != "off" for line in here),
        any("cores" in line or "cpus" in line for line in own),
    )


def _files(line: Line) -> list[list[str]]:
    if "multiplefiles" in line:
        return [spelled_out(line["multiplefiles"])]
    written = line.get("file") or line.get("files")
    return [[file] for file in spelled_out(written)] if written else []


def _in_nodes_order(
    typed: list[tuple[str, list[str]]], counts: list[tuple[str, int]], main: str
) -> list[tuple[str, list[str]]]:
    """slurmd takes as many of each type as slurm.conf gives the node, in that order."""
    ordered: list[tuple[str, list[str]]] = []
    for kind, count in counts:
        ordered += [each for each in typed if kind in ("", each[0]) and each not in ordered][:count]
    if not ordered:
        raise not_understood(main, "this node's types")
    return ordered


def _nodes_types(host: Host, main: str, name: str, env: Mapping[str, str]) -> list[tuple[str, int]]:
    node, default, written = env.get("SLURMD_NODENAME", ""), "", ""
    for line in read_lines(host, main, env, is_strict=False):
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("gres", default)
        elif "nodename" in line and has_name(line["nodename"], node):
            written = line.get("gres", default)
    counts = []
    for resource, *rest in (entry.lower().split(":") for entry in written.split(",")):
        count = int(rest.pop()[:9]) if rest and rest[-1].isdecimal() else 1
        if resource == name:
            counts.append((next((word for word in rest if word != "no_consume"), ""), count))
    return counts
