"""Slurm's gres.conf, whose order gives each device the id by which Slurm speaks of it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from devhook.host import Host
from devhook.model.hostlist import has_name, spelled_out

# The second is a node's copy where the controller hands out the configuration.
_DIRECTORIES = ("/etc/slurm", "/run/slurm/conf")


class Resource(NamedTuple):
    """What this node's lines say of one resource."""

    files: list[str]
    # Slurm finds the devices itself, and may then put them in another order.
    is_detected: bool
    # Slurm knows which cores each is near, and so can give each task its own.
    has_cores: bool


def read_resource(host: Host, name: str, env: Mapping[str, str]) -> Resource:
    directories = (os.path.dirname(env["SLURM_CONF"]),) if env.get("SLURM_CONF") else _DIRECTORIES
    text = next(filter(None, (host.read(f"{directory}/gres.conf") for directory in directories)), "")
    node = env.get("SLURMD_NODENAME", "")
    lines = (_settings(line) for line in text.replace("\\\n", " ").splitlines())
    here = [line for line in lines if has_name(line.get("nodename", node), node)]
    own = [line for line in here if line.get("name", "").lower() == name]
    written = (line.get("file") or line.get("files") for line in own)
    return Resource(
        [file for files in written if files for file in spelled_out(files)],
        any(line.get("autodetect", "off").lower() != "off" for line in here),
        any("cores" in line or "cpus" in line for line in own),
    )


def _settings(line: str) -> dict[str, str]:
    words = (word.partition("=") for word in line.partition("#")[0].split())
    return {key.lower(): value.strip('"') for key, _, value in words}
