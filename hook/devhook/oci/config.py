"""A runtime's state and a bundle's config, each converted once. oci/schemas.py has their schemas."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from devhook.model import Json
from devhook.model.device import NodeView
from devhook.model.spec import DeviceRule
from devhook.model.users import IdMap


class State(NamedTuple):
    id: str
    bundle: str
    pid: int
    # Only crun puts the root in the state.
    under_crun: bool


class Config(NamedTuple):
    root: str
    cwd: str
    arguments: tuple[str, ...]
    uid: int
    gid: int
    additional_gids: tuple[int, ...]
    # By the name of the set.
    capabilities: Mapping[str, tuple[str, ...]]
    no_new_privileges: bool
    # The soft limits, by name.
    limits: Mapping[str, int]
    process_label: str
    mount_label: str
    # Each one's destination, source and type.
    mounts: tuple[tuple[str, str, str], ...]
    # Those of the last mount at each destination.
    mount_options: Mapping[str, Sequence[str]]
    # Each one's path and arguments. The first are those that run before the root is entered, in order.
    hooks: tuple[tuple[str, ...], ...]
    container_hooks: tuple[tuple[str, ...], ...]
    # Where its startContainer hook expects the probe, or "" if it has no such hook.
    probe_place: str
    annotations: Mapping[str, str]
    namespaces: frozenset[str]
    uid_map: IdMap
    gid_map: IdMap
    # By path, the nodes that the runtime makes.
    devices: Mapping[str, NodeView]
    rules: tuple[DeviceRule, ...]
    cgroups_path: str

    @property
    def is_for_vm(self) -> bool:
        """crun's own switch, which engines keep from pods. Kata's annotations are any pod's to write."""
        return self.annotations.get("run.oci.handler") == "krun"

    def is_on_tmpfs(self, path: str) -> bool:
        return [kind for top, _, kind in self.mounts if f"{path}/".startswith(f"{top}/")][-1:] == ["tmpfs"]


def read_config(config: Json) -> Config:
    """The config must fit its schema. Go writes null for an empty list or table."""
    process, linux, hooks = config["process"], config.get("linux") or {}, config.get("hooks") or {}
    user, capabilities = process.get("user") or {}, process.get("capabilities") or {}
    mounts = config.get("mounts") or ()
    return Config(
        root=config["root"]["path"],
        cwd=process.get("cwd", "/"),
        arguments=tuple(process.get("args") or ()),
        uid=user.get("uid", 0),
        gid=user.get("gid", 0),
        additional_gids=tuple(user.get("additionalGids") or ()),
        capabilities={
            name: tuple(capabilities.get(name) or ()) for name in ("bounding", "permitted", "ambient")
        },
        no_new_privileges=process.get("noNewPrivileges", False),
        limits={each.get("type", ""): each.get("soft", 0) for each in process.get("rlimits") or ()},
        process_label=process.get("selinuxLabel", ""),
        mount_label=linux.get("mountLabel", ""),
        mounts=tuple(map(_mount, mounts)),
        mount_options={_mount(each)[0]: each.get("options") or () for each in mounts},
        hooks=_hooks(hooks.get("prestart")) + _hooks(hooks.get("createRuntime")),
        container_hooks=_hooks(hooks.get("createContainer")),
        probe_place=next(filter(None, map(probe_place, _hooks(hooks.get("startContainer")))), ""),
        annotations=config.get("annotations") or {},
        namespaces=frozenset(each["type"] for each in linux.get("namespaces") or ()),
        uid_map=_id_map(linux.get("uidMappings")),
        gid_map=_id_map(linux.get("gidMappings")),
        devices={each["path"]: _device(each) for each in linux.get("devices") or ()},
        rules=tuple(map(_rule, (linux.get("resources") or {}).get("devices") or ())),
        cgroups_path=linux.get("cgroupsPath", ""),
    )


def _rule(rule: Json) -> DeviceRule:
    major, minor = (-1 if rule.get(key) is None else rule[key] for key in ("major", "minor"))
    return DeviceRule(
        rule.get("allow", False), rule.get("type") or "a", major, minor, rule.get("access") or "rwm"
    )


def _mount(mount: Json) -> tuple[str, str, str]:
    return (
        os.path.normpath("/" + mount["destination"].lstrip("/")),
        mount.get("source", ""),
        mount.get("type", ""),
    )


def _hooks(hooks: list[Json] | None) -> tuple[tuple[str, ...], ...]:
    return tuple((hook["path"], *(hook.get("args") or ())) for hook in hooks or ())


def _id_map(rows: list[Json] | None) -> IdMap:
    return tuple((row.get("containerID", 0), row.get("hostID", 0), row["size"]) for row in rows or ())


def _device(device: Json) -> NodeView:
    numbers = os.makedev((device.get("major") or 0) & 0xFFF, (device.get("minor") or 0) & 0xFFFFF)
    mode = 0o666 if device.get("fileMode") is None else device["fileMode"] & 0o7777
    return NodeView(stat.S_IFCHR | mode, numbers, device.get("uid") or 0, device.get("gid") or 0)


def hook_names(hooks: Iterable[tuple[str, ...]]) -> frozenset[str]:
    return frozenset(os.path.basename(word) for hook in hooks for word in hook)


def is_our_hook(hook: tuple[str, ...]) -> bool:
    """Says whether it is our guard, or `devhook prestart`. A CDI device's hook checks only that device."""
    return hook[0].endswith("/devhook/oci-hook") or (
        "devhook" in hook_names([hook]) and hook[-1] == "prestart"
    )


def probe_place(hook: tuple[str, ...]) -> str:
    place, _, program = "".join(hook[2:3]).rpartition("/")
    return place if (program, *hook[3:]) == ("devhook", "probe") else ""


def cdi_devices(config: Config) -> list[str]:
    """Returns those that it has from devhook's own specs, each as CLASS=NAME."""
    return [hook[-1] for hook in config.hooks if hook[-3:-1] == ("prestart", "--cdi")]
