"""Slurm's gres.conf, whose order gives each device the id by which Slurm speaks of it.

What cannot be understood raises OSError, as what cannot be read does. A guess would name the wrong device.
"""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devhook.formats.hostlist import has_name, spelled_out
from devhook.host import Host

# The second is a node's copy where the controller hands out the configuration.
_DIRECTORIES = ("/etc/slurm", "/run/slurm/conf")
_SETTING = re.compile(r'([\w.]+)\s*[-+*/]?=\s*("[^"]*"|\S*)')
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.IGNORECASE)
_MAX_DEPTH = 8
_FILE_KEYS = {"file", "files", "multiplefiles"}
_OTHER_KEYS = {"autodetect", "cores", "count", "cpus", "flags", "link", "links", "name", "nodename", "type"}

Line = dict[str, str]


class Resource(NamedTuple):
    """What this node's lines say of one resource."""

    # The files of each id. Only MultipleFiles= gives one several.
    files: list[list[str]]
    # Slurm finds the devices itself, and may then put them in another order.
    is_detected: bool
    # Slurm knows which cores each is near, and so can give each task its own.
    has_cores: bool


def read_resource(host: Host, name: str, env: Mapping[str, str]) -> Resource:
    mains = [env["SLURM_CONF"]] if env.get("SLURM_CONF") else [f"{top}/slurm.conf" for top in _DIRECTORIES]
    beside = ((main, f"{os.path.dirname(main)}/gres.conf") for main in mains)
    main, path = next((pair for pair in beside if host.stat(pair[1])), ("", ""))
    node = env.get("SLURMD_NODENAME", "")
    lines = _lines(host, path, env) if path else ()
    here = [line for line in lines if has_name(line.get("nodename", node), node)]
    here.sort(key=lambda line: "nodename" in line)  # slurmd takes the lines for every node first.
    own = [line for line in here if line.get("name", "").lower() == name]
    if unknown := {key for line in own for key in line} - _FILE_KEYS - _OTHER_KEYS:
        raise _not_understood(path, f"the key {min(unknown)}")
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
        raise _not_understood(main, "this node's types")
    return ordered


def _nodes_types(host: Host, main: str, name: str, env: Mapping[str, str]) -> list[tuple[str, int]]:
    node, default, written = env.get("SLURMD_NODENAME", ""), "", ""
    for line in _lines(host, main, env, is_strict=False):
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


def _lines(
    host: Host, path: str, env: Mapping[str, str], is_strict: bool = True, depth: int = 0
) -> Iterator[Line]:
    """Only a few of slurm.conf's keys matter here, so what else it has need not be understood."""
    if depth > _MAX_DEPTH or not host.stat(path):
        raise _not_understood(path, "a file that is missing, or includes itself")
    for line in re.sub(r"\\[^\S\n]*\n", "", re.sub(r"(?<!\\)#.*", "", host.read(path))).splitlines():
        if include := _INCLUDE.fullmatch(line):
            other = include[1].replace("%c", env.get("SLURM_CLUSTER_NAME", "%c").lower())
            yield from _lines(host, os.path.join(os.path.dirname(path), other), env, is_strict, depth + 1)
        elif is_strict and _SETTING.sub("", line).strip():
            raise _not_understood(path, "a line")
        else:
            yield {key.lower(): value.strip('"') for key, value in _SETTING.findall(line)}


def _not_understood(path: str, what: str) -> OSError:
    return OSError(errno.EINVAL, f"cannot make out {what}", path)
