"""A runtime's state and a bundle's config, each converted once. oci/schemas.py has their schemas."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from devhook.formats.fields import Fields, count
from devhook.model.target import DeviceRule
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
    # Each one's path and arguments. The first are those that run before the root is entered, in order.
    hooks: tuple[tuple[str, ...], ...]
    container_hooks: tuple[tuple[str, ...], ...]
    annotations: Mapping[str, str]
    namespaces: frozenset[str]
    uid_map: IdMap
    gid_map: IdMap
    device_paths: frozenset[str]
    rules: tuple[DeviceRule, ...]
    cgroups_path: str

    @property
    def is_for_vm(self) -> bool:
        """crun's own switch, which engines keep from pods. Kata's annotations are any pod's to write."""
        return self.annotations.get("run.oci.handler") == "krun"

    def is_on_tmpfs(self, path: str) -> bool:
        return [kind for top, _, kind in self.mounts if f"{path}/".startswith(f"{top}/")][-1:] == ["tmpfs"]


def read_state(value: object) -> State:
    state = Fields(value)
    state.text("status", ""), state.text("root", ""), state.text_table("annotations")
    return State(state.text("id"), state.text("bundle"), state.count("pid", 0), "root" in state.members)


def read_environment(value: object) -> tuple[str, ...]:
    """Only this much need be sound in a container that asks for nothing."""
    return Fields(value).table("process").texts("env")


def read_config(value: object) -> Config:
    config = Fields(value)
    process, linux, hooks = config.required_table("process"), config.table("linux"), config.table("hooks")
    user, capabilities = process.table("user"), process.table("capabilities")
    process.texts("env")
    return Config(
        root=config.required_table("root").text("path"),
        cwd=process.text("cwd", "/"),
        uid=user.count("uid", 0),
        gid=user.count("gid", 0),
        additional_gids=tuple(map(count, user.items("additionalGids"))),
        capabilities={name: capabilities.texts(name) for name in ("bounding", "permitted", "ambient")},
        no_new_privileges=process.flag("noNewPrivileges"),
        limits={
            each.text("type", ""): each.count("soft", 0, float("inf")) for each in process.tables("rlimits")
        },
        process_label=process.text("selinuxLabel", ""),
        mount_label=linux.text("mountLabel", ""),
        mounts=tuple(map(_mount, config.tables("mounts"))),
        hooks=tuple(map(_hook, hooks.tables("prestart") + hooks.tables("createRuntime"))),
        container_hooks=tuple(map(_hook, hooks.tables("createContainer"))),
        annotations=config.text_table("annotations"),
        namespaces=frozenset(map(_namespace, linux.tables("namespaces"))),
        uid_map=tuple(map(_id_range, linux.tables("uidMappings"))),
        gid_map=tuple(map(_id_range, linux.tables("gidMappings"))),
        device_paths=frozenset(map(_device_path, linux.tables("devices"))),
        rules=read_rules(linux.table("resources").members),
        cgroups_path=linux.text("cgroupsPath", ""),
    )


def read_rules(resources: object) -> tuple[DeviceRule, ...]:
    return tuple(
        DeviceRule(
            rule.flag("allow"),
            rule.text("type", "") or "a",
            rule.number_or("major", -1),
            rule.number_or("minor", -1),
            rule.text("access", "") or "rwm",
        )
        for rule in Fields(resources).tables("devices")
    )


def _mount(mount: Fields) -> tuple[str, str, str]:
    destination = os.path.normpath("/" + mount.text("destination").lstrip("/"))
    return destination, mount.text("source", ""), mount.text("type", "")


def _hook(hook: Fields) -> tuple[str, ...]:
    return hook.text("path"), *hook.texts("args")


def _namespace(namespace: Fields) -> str:
    namespace.text("path", "")
    return namespace.text("type")


def _id_range(row: Fields) -> tuple[int, int, int]:
    return row.count("containerID", 0), row.count("hostID", 0), row.count("size")


def _device_path(device: Fields) -> str:
    device.number_or("major", -1), device.number_or("minor", -1)
    return device.text("path")
