"""An OCI bundle's config, read as facts about its container."""

from __future__ import annotations

import json
import os

from devhook.documents import load_json
from devhook.errors import BadInput
from devhook.linux.process import IDENTITY, Credentials, IdMap
from devhook.plan.target import Grants, Target, User
from devhook.request import Request, parse_env
from devhook.schemas import validate
from devhook.schemas.oci import CONFIG, ENVIRONMENT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from devhook.schemas import Json

# The last is how containerd's --gpus calls it.
_NVIDIA_HOOKS = {"nvidia-container-runtime-hook", "nvidia-container-toolkit", "nvidia-container-cli"}
_NVIDIA_CDI_HOOKS = ("nvidia-cdi-hook", "nvidia-ctk")
_NVIDIA_ID_MOUNTS = "/var/run/nvidia-container-devices"


class Bundle:
    def __init__(self, directory: str, config_name: str = "config.json") -> None:
        self.directory = directory
        self.path = os.path.join(directory, config_name)
        self.config = load_json(self.path, ENVIRONMENT)
        self.request = Request(parse_env(self.items("process", "env")))
        self.under_crun = False

    def validate(self) -> None:
        validate(self.config, CONFIG, self.path)
        if not self.config["root"]["path"].isprintable():
            raise BadInput(f"{self.path}: root.path: not a valid path")

    def table(self, *keys: str) -> Json:
        value = self.config
        for key in keys:
            value = value.get(key) or {}
        return value

    def items(self, *keys: str) -> list[Any]:
        return self.table(*keys[:-1]).get(keys[-1]) or []

    @property
    def rootfs(self) -> str:
        return os.path.realpath(os.path.join(self.directory, self.config["root"]["path"]))

    @property
    def cgroups_path(self) -> str:
        return str(self.table("linux").get("cgroupsPath", ""))

    def is_for_vm(self) -> bool:
        """crun's own switch, which engines keep from pods. Kata's annotations are any pod's to write."""
        return self.table("annotations").get("run.oci.handler") == "krun"

    def is_on_tmpfs(self, path: str) -> bool:
        holders = [mount for top, mount in self._mounts() if f"{path}/".startswith(f"{top}/")]
        return bool(holders) and holders[-1].get("type") == "tmpfs"

    def credentials(self) -> Credentials:
        user = self.table("process", "user")
        # podman writes this for every runtime, and runc drops the groups all the same.
        keeps_groups = (
            self.under_crun and self.table("annotations").get("run.oci.keep_original_groups") == "1"
        )
        groups = None if keeps_groups else self.items("process", "user", "additionalGids")
        return Credentials(user.get("uid", 0), user.get("gid", 0), groups, self._keeps("CAP_DAC_OVERRIDE"))

    def id_map(self, kind: str) -> IdMap:
        rows = self.items("linux", f"{kind}Mappings")
        return [(row.get("containerID", 0), row.get("hostID", 0), row["size"]) for row in rows] or IDENTITY

    def unshares(self, kind: str) -> bool:
        return any(namespace["type"] == kind for namespace in self.items("linux", "namespaces"))

    def labels(self) -> dict[str, str]:
        notes = self.table("annotations")
        return {
            "namespace": self._namespace() or "",
            "pod": notes.get("io.kubernetes.pod.name") or notes.get("io.kubernetes.cri.sandbox-name", ""),
            "container": notes.get("io.kubernetes.container.name")
            or notes.get("io.kubernetes.cri.container-name", ""),
        }

    def hooks(self) -> list[Json]:
        """Those that run before the container's root is entered, in order."""
        return self.items("hooks", "prestart") + self.items("hooks", "createRuntime")

    def target(self, rootful: bool, inherited_memlock: int | None = None) -> Target:
        target = Target()
        target.user = User(self.credentials(), self.id_map("uid"), self.id_map("gid"))
        target.rootless = not rootful
        target.grants = self._grants(rootful)
        target.namespace = self._namespace()
        target.sys_admin = "CAP_SYS_ADMIN" in self.items("process", "capabilities", "bounding")
        target.privileged = target.sys_admin and self._allows_every_device()
        target.toolkit = self._toolkit()
        target.mounted_gpu_ids = [
            path.removeprefix(f"{_NVIDIA_ID_MOUNTS}/")
            for path, mount in self._mounts()
            if path.startswith(f"{_NVIDIA_ID_MOUNTS}/") and mount.get("source") == "/dev/null"
        ]
        target.own_network = self.unshares("network")
        if not (rootful and self._keeps("CAP_IPC_LOCK") and not self.unshares("user")):
            limits = {limit.get("type"): limit.get("soft", 0) for limit in self.items("process", "rlimits")}
            target.memlock = limits.get("RLIMIT_MEMLOCK", inherited_memlock)
        return target

    def _keeps(self, capability: str) -> bool:
        """Whether the container's program has a capability after its exec."""
        sets = ["ambient"]
        if self.table("process", "user").get("uid", 0) == 0:
            sets = ["bounding", "permitted"] if self.table("process").get("noNewPrivileges") else ["bounding"]
        return all(capability in self.items("process", "capabilities", name) for name in sets)

    def _mounts(self) -> list[tuple[str, Json]]:
        return [
            (os.path.normpath("/" + mount["destination"].lstrip("/")), mount)
            for mount in self.items("mounts")
        ]

    def _grants(self, rootful: bool) -> Grants:
        bound = {path for path, mount in self._mounts() if mount.get("source", "").startswith("/dev")}
        paths = {device["path"] for device in self.items("linux", "devices")} | (bound - {"/dev"})
        whole_dev = "/dev" in bound and not self.is_on_tmpfs("/dev")
        return Grants(paths, whole_dev, self.items("linux", "resources", "devices") if rootful else None)

    def _allows_every_device(self) -> bool:
        for rule in reversed(self.items("linux", "resources", "devices")):
            if not rule.get("allow"):
                return False
            any_number = rule.get("major") in (None, -1) and rule.get("minor") in (None, -1)
            if any_number and rule.get("type", "a") in ("", "a") and "rw" in (rule.get("access") or "rwm"):
                return True
        return False

    def _namespace(self) -> str | None:
        """Pods can write annotations too, so a namespace counts only if every mention of it agrees."""
        notes = self.table("annotations")
        mentions = {
            notes[k]
            for k in ("io.kubernetes.pod.namespace", "io.kubernetes.cri.sandbox-namespace")
            if k in notes
        }
        if "io.kubernetes.cri-o.Labels" in notes:
            try:
                mentions.add(
                    str(json.loads(notes["io.kubernetes.cri-o.Labels"])["io.kubernetes.pod.namespace"])
                )
            except (ValueError, KeyError, TypeError, RecursionError):
                mentions.add("")
        if mentions:
            return mentions.pop() if len(mentions) == 1 else ""
        # podman's pods carry some cri-o annotations, but none of these. cri-dockerd's carry none at all.
        by_engine = (
            "io.kubernetes.cri.container-type" in notes or notes.get("io.container.manager") == "cri-o"
        )
        by_kubelet = "kubepods" in self.cgroups_path or any(
            _is_kubelets(path, mount.get("source", "")) for path, mount in self._mounts()
        )
        return "" if by_engine or by_kubelet else None

    def _toolkit(self) -> str:
        hooks = self.hooks()
        theirs = [n for n, hook in enumerate(hooks) if not _NVIDIA_HOOKS.isdisjoint(_words(hook))]
        ours = [n for n, hook in enumerate(hooks) if is_our_hook(hook)]
        if theirs:
            return "after" if ours and ours[0] < theirs[-1] else "before"
        by_cdi = any(
            os.path.basename(h["path"]) in _NVIDIA_CDI_HOOKS for h in self.items("hooks", "createContainer")
        )
        return "before" if by_cdi else ""


def is_our_hook(hook: Json) -> bool:
    """Our guard, or `devhook prestart` however it is run. A CDI device's hook checks only that device."""
    words = _words(hook)
    return hook["path"].endswith("/devhook/oci-hook") or ("devhook" in words and words[-1] == "prestart")


def _is_kubelets(path: str, source: str) -> bool:
    is_hosts_file = path == "/etc/hosts" and source.endswith("/etc-hosts")
    return "/pods/" in source and (is_hosts_file or path == "/dev/termination-log")


def _words(hook: Json) -> list[str]:
    return [os.path.basename(word) for word in (hook["path"], *(hook.get("args") or []))]
