"""Whether a container is a pod's, and whose, or else what its engine calls it."""

import json
import os
from contextlib import suppress

from devhook.linux import process
from devhook.linux.files import read_attribute
from devhook.oci.config import Config

_NAMESPACE = "io.kubernetes.pod.namespace"
# A site may have scripts between conmon and the runtime.
_MAX_ANCESTORS = 6


def labels_for(config: Config, container: str) -> dict[str, str]:
    """Returns the names by which people know the container of this id. Those that it lacks are ""."""
    name = _engines_name(config, container) if pod_namespace(config) is None else ""
    return {**pod_labels(config), "name": name}


def pod_labels(config: Config) -> dict[str, str]:
    notes = config.annotations
    return {
        "namespace": pod_namespace(config) or "",
        "pod": notes.get("io.kubernetes.pod.name") or notes.get("io.kubernetes.cri.sandbox-name", ""),
        "container": notes.get("io.kubernetes.container.name")
        or notes.get("io.kubernetes.cri.container-name", ""),
    }


def _engines_name(config: Config, container: str) -> str:
    """Neither engine puts it in the spec. A container whose name cannot be read starts all the same."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if config.annotations.get("io.container.manager") == "libpod":
            return _podmans_name(container)
        if len(container) == 64 and container.isalnum():
            return _dockers_name(config, container)
    return ""


def _podmans_name(container: str) -> str:
    """podman tells it to conmon, which has called the runtime."""
    pid = os.getppid()
    for _ in range(_MAX_ANCESTORS):
        words = read_attribute(f"/proc/{pid}/cmdline").split("\0")
        if "-c" in words and "-n" in words and words[words.index("-c") + 1] == container:
            return words[words.index("-n") + 1]
        pid = int(process.status(pid)["PPid"][0])
    return ""


def _dockers_name(config: Config, container: str) -> str:
    """Docker keeps it beside the files that it mounts in /etc, which are another's in a shared network."""
    for path, source, _ in config.mounts:
        directory = os.path.dirname(os.path.dirname(source))
        if path in ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf") and directory.endswith("/containers"):
            saved = f"{directory}/{container}/config.v2.json"
            if os.path.isfile(saved):
                name: str = json.loads(read_attribute(saved))["Name"].removeprefix("/")
                return name
    return ""


def pod_namespace(config: Config) -> str | None:
    """Pods can write annotations too, so a namespace counts only if every mention of it agrees."""
    notes = config.annotations
    mentions = {notes[key] for key in (_NAMESPACE, "io.kubernetes.cri.sandbox-namespace") if key in notes}
    if "io.kubernetes.cri-o.Labels" in notes:
        try:
            mentions.add(str(json.loads(notes["io.kubernetes.cri-o.Labels"])[_NAMESPACE]))
        except (ValueError, KeyError, TypeError, RecursionError):
            mentions.add("")
    if mentions:
        return mentions.pop() if len(mentions) == 1 else ""
    # podman's pods carry some cri-o annotations, but none of these. cri-dockerd's carry none at all.
    by_engine = "io.kubernetes.cri.container-type" in notes or notes.get("io.container.manager") == "cri-o"
    by_kubelet = "kubepods" in config.cgroups_path or any(_is_kubelets(*mount[:2]) for mount in config.mounts)
    return "" if by_engine or by_kubelet else None


def _is_kubelets(path: str, source: str) -> bool:
    is_hosts_file = path == "/etc/hosts" and source.endswith("/etc-hosts")
    return "/pods/" in source and (is_hosts_file or path == "/dev/termination-log")
