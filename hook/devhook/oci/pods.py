"""Whether a container is a pod's, and whose."""

import json

from devhook.oci.config import Config

_NAMESPACE = "io.kubernetes.pod.namespace"


def pod_labels(config: Config) -> dict[str, str]:
    notes = config.annotations
    return {
        "namespace": pod_namespace(config) or "",
        "pod": notes.get("io.kubernetes.pod.name") or notes.get("io.kubernetes.cri.sandbox-name", ""),
        "container": notes.get("io.kubernetes.container.name")
        or notes.get("io.kubernetes.cri.container-name", ""),
    }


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
