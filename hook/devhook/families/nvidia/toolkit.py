"""The limits that NVIDIA's container toolkit puts on requests, which hold for devhook too."""

from typing import Any, NamedTuple

from devhook.errors import BadInput
from devhook.host import Host
from devhook.model.selection import split_list

# The second is the GPU Operator's.
CONFIGS = (
    "/etc/nvidia-container-runtime/config.toml",
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
)
VARIABLES = "accept-nvidia-visible-devices-envvar-when-unprivileged"
MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
CAPABILITIES = "supported-driver-capabilities"
SWARM = "swarm-resource"
IGNORE_IMEX = "features.ignore-imex-channel-requests"
_TYPES = {VARIABLES: bool, MOUNTS: bool, CAPABILITIES: str, SWARM: str, IGNORE_IMEX: bool}


class Limits(NamedTuple):
    variables_accepted: bool
    mounts_accepted: bool
    imex_ignored: bool
    # None for all of them.
    capabilities: frozenset[str] | None
    # Where one of these is set, it takes the place of NVIDIA_VISIBLE_DEVICES.
    swarm_variables: tuple[str, ...]


NO_LIMITS = Limits(True, False, False, None, ())


def read_limits(host: Host) -> Limits:
    configs = [settings(host.read(path), path) for path in CONFIGS]
    lists = [frozenset(split_list(config[CAPABILITIES])) for config in configs if CAPABILITIES in config]
    lists = [names for names in lists if "all" not in names]
    return Limits(
        variables_accepted=all(config.get(VARIABLES, True) for config in configs),
        mounts_accepted=any(config.get(MOUNTS) for config in configs),
        imex_ignored=any(config.get(IGNORE_IMEX) for config in configs),
        capabilities=frozenset.intersection(*lists) if lists else None,
        swarm_variables=tuple(name for config in configs for name in split_list(config.get(SWARM, ""))),
    )


def settings(text: str, path: str) -> dict[str, Any]:
    """Those that limit requests, by dotted key."""
    if not text:
        return {}
    from devhook.formats.documents import parse_toml

    config = parse_toml(text.removeprefix("\ufeff"), path)
    if not isinstance(features := config.get("features", {}), dict):
        raise BadInput(f"{path}: features: expected a table")
    config |= {f"features.{key}": value for key, value in features.items()}
    for key, kind in _TYPES.items():
        if key in config and not isinstance(config[key], kind):
            raise BadInput(f"{path}: {key}: expected {'true or false' if kind is bool else 'a string'}")
    return {key: config[key] for key in _TYPES if key in config}
