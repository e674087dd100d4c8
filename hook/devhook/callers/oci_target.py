"""What an OCI config says of its container and of those who serve it."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from devhook.checks.shared import LOW_MEMLOCK
from devhook.families import FAMILIES
from devhook.formats.schema import TEXT, array, fits, mapping
from devhook.linux import process
from devhook.linux.files import capacity
from devhook.linux.image import Image, brings_libraries, image_at
from devhook.model.allocation import ALLOCATION, Allocation
from devhook.model.caller import BY_ALLOCATION, FOR_ADMIN, Advice, Caller
from devhook.model.spec import Given, Spec
from devhook.model.users import IDENTITY, User
from devhook.oci.bundle import Bundle
from devhook.oci.config import Config, cdi_devices, hook_names, is_our_hook
from devhook.oci.pods import pod_namespace
from devhook.plan.target import Target

_RAISE_CEILING = "have the admin set your memlock to unlimited in /etc/security/limits.conf, and log in again"
_FOR_PODS = Advice(
    regrant="restart the device plugin, and then the pod",
    request="request it from the device plugin, in the pod's resources",
    volume="request devices from the device plugin, and mount no hostPath at {directory}",
    group="add {gid} to the pod's supplementalGroups",
    memlock="add the IPC_LOCK capability, or have the admin set LimitMEMLOCK=infinity for the runtime",
    network="hostNetwork: true, or a macvlan on that netdev",
    shared_memory="mount an emptyDir with medium: Memory at /dev/shm",
    for_admin=FOR_ADMIN,
)


def caller_in(namespace: str | None) -> Caller:
    """Returns the caller of a pod in this namespace, or with None of any other container."""
    return (
        Caller() if namespace is None else Caller(namespace=namespace, origin=BY_ALLOCATION, advice=_FOR_PODS)
    )


def target_of(
    config: Config,
    rootful: bool,
    inherited_memlock: int | None = None,
    under_crun: bool = False,
    cdi: str = "",
) -> Target:
    """`cdi` is the device of devhook's own CDI specs whose hook is asking, if one is."""
    sys_admin = "CAP_SYS_ADMIN" in config.capabilities["bounding"]
    unlimited = rootful and _keeps(config, "CAP_IPC_LOCK") and "user" not in config.namespaces
    # Without root, no option goes beyond it.
    ceiling = None if rootful else process.memlock_limit("self", hard=True)
    spec = Spec(
        user=_user(config, under_crun),
        rootless=not rootful,
        given=_given(config, rootful),
        sys_admin=sys_admin,
        privileged=sys_admin and _allows_every_device(config),
        null_mounts=tuple(path for path, source, _ in config.mounts if source == "/dev/null"),
        memlock=None if unlimited else config.limits.get("RLIMIT_MEMLOCK", inherited_memlock),
        sets_memlock=config.limits.get("RLIMIT_MEMLOCK") is not None
        and (ceiling is None or ceiling >= LOW_MEMLOCK),
        arguments=config.arguments,
        shared_memory=_shared_memory(config),
        own_network="network" in config.namespaces,
    )
    ours = next((number for number, hook in enumerate(config.hooks) if is_our_hook(hook)), len(config.hooks))
    caller = caller_in(pod_namespace(config))
    if caller.in_pod and ALLOCATION in config.annotations:
        caller = caller._replace(allocation=_allocation(config.annotations[ALLOCATION]))
    if ceiling is not None and ceiling < LOW_MEMLOCK:
        caller = caller._replace(advice=caller.advice._replace(memlock=_RAISE_CEILING))
    return Target(spec, caller).told(
        # Those of the second kind come with a CDI spec, whose nodes are there from the first.
        earlier_hooks=hook_names(config.hooks[:ours] + config.container_hooks),
        later_hooks=hook_names(config.hooks[ours + 1 :]),
        by_cdi=bool(cdi),
        can_hide=not cdi,
        cdi_families=frozenset(device.partition("=")[0] for device in cdi_devices(config)),
        advice=caller.advice._replace(regrant="run `devhook cdi` again") if cdi else caller.advice,
    )


def _allocation(text: str) -> Allocation:
    """While no agent runs, a pod may have written it, which changes only what the pod itself is told."""
    with suppress(ValueError, RecursionError):
        if fits(said := json.loads(text), mapping(array(TEXT))):
            return Allocation(*(tuple(said.get(name, ())) for name in Allocation._fields))
    return Allocation()


def _shared_memory(config: Config) -> int | None:
    """Docker mounts a tmpfs with a size, and podman and Kubernetes bind one that they have made."""
    for _, source, kind in [mount for mount in config.mounts if mount[0] == "/dev/shm"][-1:]:
        if kind != "tmpfs":
            return capacity(source)
        sizes = [each[5:].lower() for each in config.mount_options["/dev/shm"] if each.startswith("size=")]
        if found := re.fullmatch(r"([0-9]{1,18})([kmgt]?)", "".join(sizes[-1:])):
            return int(found[1]) << 10 * " kmgt".index(found[2] or " ") or None
    return None


def _user(config: Config, under_crun: bool) -> User:
    # podman writes this for every runtime, and runc drops the groups all the same.
    keeps_groups = under_crun and config.annotations.get("run.oci.keep_original_groups") == "1"
    groups, maps = None if keeps_groups else config.additional_gids, (config.uid_map, config.gid_map)
    return User(
        config.uid,
        config.gid,
        groups,
        _keeps(config, "CAP_DAC_OVERRIDE"),
        maps[0] or IDENTITY,
        maps[1] or IDENTITY,
    )


def _keeps(config: Config, capability: str) -> bool:
    """Says whether the container's program has a capability after its exec."""
    sets = ["ambient"]
    if config.uid == 0:
        sets = ["bounding", "permitted"] if config.no_new_privileges else ["bounding"]
    return all(capability in config.capabilities[name] for name in sets)


def _given(config: Config, rootful: bool) -> Given:
    bound = {path for path, source, _ in config.mounts if source.startswith("/dev")}
    whole_dev, bound = "/dev" in bound and not config.is_on_tmpfs("/dev"), bound - {"/dev"}
    # Without root, --device is a mount too, and only a whole directory is certain to be a volume.
    volumes = bound if rootful else bound.intersection(family.node_directory for family in FAMILIES)
    return Given(
        frozenset({*config.devices, *bound}),
        whole_dev,
        config.rules if rootful else None,
        volumes=frozenset(volumes.difference(config.devices)),
        made=config.devices,
    )


def _allows_every_device(config: Config) -> bool:
    for rule in reversed(config.rules):
        if not rule.allow:
            return False
        if (rule.type, rule.major, rule.minor) == ("a", -1, -1) and "rw" in rule.access:
            return True
    return False


def image_in(bundle: Bundle, config: Config) -> "Callable[[], Image] | None":
    """Returns a way to open the image before the runtime has mounted any volume, if none brings libraries."""
    rootfs, env = bundle.rootfs(config), bundle.request.env
    is_complete = os.path.isdir(rootfs) and not brings_libraries((path for path, *_ in config.mounts), env)
    return image_at(rootfs, env, config.cwd) if is_complete else None
