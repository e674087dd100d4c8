"""What a config says of its container, for planning."""

import os
from collections.abc import Iterable

from devhook.model.target import Given, Target
from devhook.model.users import IDENTITY, User
from devhook.oci.config import Config
from devhook.oci.pods import pod_namespace


def target_of(
    config: Config, rootful: bool, inherited_memlock: int | None = None, under_crun: bool = False
) -> Target:
    sys_admin = "CAP_SYS_ADMIN" in config.capabilities["bounding"]
    unlimited = rootful and _keeps(config, "CAP_IPC_LOCK") and "user" not in config.namespaces
    ours = next((number for number, hook in enumerate(config.hooks) if is_our_hook(hook)), len(config.hooks))
    return Target(
        user=_user(config, under_crun),
        rootless=not rootful,
        given=_given(config, rootful),
        namespace=pod_namespace(config),
        sys_admin=sys_admin,
        privileged=sys_admin and _allows_every_device(config),
        # Those of the second kind come with a CDI spec, whose nodes are there from the first.
        earlier_hooks=_names(config.hooks[:ours] + config.container_hooks),
        later_hooks=_names(config.hooks[ours + 1 :]),
        null_mounts=tuple(path for path, source, _ in config.mounts if source == "/dev/null"),
        cdi_families=frozenset(device.partition("=")[0] for device in cdi_devices(config)),
        memlock=None if unlimited else config.limits.get("RLIMIT_MEMLOCK", inherited_memlock),
        own_network="network" in config.namespaces,
    )


def for_cdi(target: Target) -> Target:
    """In a pod, nodes that CDI granted can be given to their user later, as KubeVirt does."""
    return target._replace(by_cdi=True, any_user=target.in_pod)


def is_our_hook(hook: tuple[str, ...]) -> bool:
    """Our guard, or `devhook prestart` however it is run. A CDI device's hook checks only that device."""
    return hook[0].endswith("/devhook/oci-hook") or ("devhook" in _names([hook]) and hook[-1] == "prestart")


def cdi_devices(config: Config) -> list[str]:
    """Those that it has from devhook's own specs, each as CLASS=NAME."""
    return [hook[-1] for hook in config.hooks if hook[-3:-1] == ("prestart", "--cdi")]


def _names(hooks: Iterable[tuple[str, ...]]) -> frozenset[str]:
    return frozenset(os.path.basename(word) for hook in hooks for word in hook)


def _user(config: Config, under_crun: bool) -> User:
    # podman writes this for every runtime, and runc drops the groups all the same.
    keeps_groups = under_crun and config.annotations.get("run.oci.keep_original_groups") == "1"
    groups, overrides_modes = (
        None if keeps_groups else config.additional_gids,
        _keeps(config, "CAP_DAC_OVERRIDE"),
    )
    return User(
        config.uid,
        config.gid,
        groups,
        overrides_modes,
        config.uid_map or IDENTITY,
        config.gid_map or IDENTITY,
    )


def _keeps(config: Config, capability: str) -> bool:
    """Whether the container's program has a capability after its exec."""
    sets = ["ambient"]
    if config.uid == 0:
        sets = ["bounding", "permitted"] if config.no_new_privileges else ["bounding"]
    return all(capability in config.capabilities[name] for name in sets)


def _given(config: Config, rootful: bool) -> Given:
    bound = {path for path, source, _ in config.mounts if source.startswith("/dev")}
    whole_dev = "/dev" in bound and not config.is_on_tmpfs("/dev")
    return Given(config.device_paths | (bound - {"/dev"}), whole_dev, config.rules if rootful else None)


def _allows_every_device(config: Config) -> bool:
    for rule in reversed(config.rules):
        if not rule.allow:
            return False
        if (rule.type, rule.major, rule.minor) == ("a", -1, -1) and "rw" in rule.access:
            return True
    return False
