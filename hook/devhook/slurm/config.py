"""Slurm's configuration files. What cannot be understood raises OSError, as what cannot be read does."""

import errno
import os
import re
from collections.abc import Iterator, Mapping

from devhook.host import Host

# The second is a node's copy where the controller hands out the configuration.
_DIRECTORIES = ("/etc/slurm", "/run/slurm/conf", "/usr/local/etc", "/opt/slurm/etc")
_SETTING = re.compile(r'([\w.]+)\s*[-+*/]?=\s*("[^"]*"|\S*)')
_INCLUDE = re.compile(r"\s*include\s+(\S+)\s*", re.IGNORECASE)
_MAX_DEPTH = 8

Line = dict[str, str]


def locate(host: Host, name: str, env: Mapping[str, str]) -> tuple[str, str]:
    """Returns the paths of slurm.conf and of the file of this name beside it, or two empty ones."""
    mains = [env["SLURM_CONF"]] if env.get("SLURM_CONF") else [f"{top}/slurm.conf" for top in _DIRECTORIES]
    beside = ((main, main if name == "slurm.conf" else f"{os.path.dirname(main)}/{name}") for main in mains)
    return next((pair for pair in beside if host.stat(pair[1])), ("", ""))


def read_lines(
    host: Host, path: str, env: Mapping[str, str], is_strict: bool = True, depth: int = 0
) -> Iterator[Line]:
    """Only a few of slurm.conf's keys matter here, so what else it has need not be understood."""
    if depth > _MAX_DEPTH or not host.stat(path):
        raise not_understood(path, "a file that is missing, or includes itself")
    for line in re.sub(r"\\[^\S\n]*\n", "", re.sub(r"(?<!\\)#.*", "", host.read(path))).splitlines():
        if include := _INCLUDE.fullmatch(line):
            other = include[1].replace("%c", env.get("SLURM_CLUSTER_NAME", "%c").lower())
            yield from read_lines(host, os.path.join(os.path.dirname(path), other), env, is_strict, depth + 1)
        elif is_strict and _SETTING.sub("", line).strip():
            raise not_understood(path, "a line")
        else:
            yield {key.lower(): value.strip('"') for key, value in _SETTING.findall(line)}


def not_understood(path: str, what: str) -> OSError:
    return OSError(errno.EINVAL, f"cannot make out {what}", path)
