"""What a container's NVIDIA variables come to, under policy and the toolkit's own limits."""

from collections.abc import Iterable
from typing import NamedTuple

from devhook.errors import shorten
from devhook.families.nvidia import NVIDIA, VARIABLE, toolkit
from devhook.families.nvidia.toolkit import Limits
from devhook.model.checks import BAD_REQUEST, REMARK, REQUEST_READING, Finding
from devhook.model.grant import Terms
from devhook.model.selection import Selection
from devhook.model.spec import Spec

CAPABILITIES = ("compute", "compat32", "display", "graphics", "ngx", "utility", "video")
CAPABILITIES_VARIABLE, IMEX_VARIABLE = "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_IMEX_CHANNELS"

_ID_MOUNTS = "/var/run/nvidia-container-devices/"
_MAX_IMEX_CHANNEL = 2**20 - 1


class Options(NamedTuple):
    """What the request wants beside the GPUs."""

    # As written, and with `all` spelled out.
    written: frozenset[str]
    capabilities: frozenset[str]
    imex_channels: tuple[int, ...]
    # Of "config" and "monitor".
    mig_roles: tuple[str, ...]
    findings: tuple[Finding, ...]


def _mounted_ids(spec: Spec, limits: Limits) -> list[str]:
    paths = spec.null_mounts if limits.mounts_accepted else ()
    return [path.removeprefix(_ID_MOUNTS) for path in paths if path.startswith(_ID_MOUNTS)]


def _is_trusted(terms: Terms) -> bool:
    """The toolkit's limits on unprivileged containers guard nothing where the hook is unprivileged too."""
    return terms.spec.sys_admin or terms.caller.is_unprivileged


def accepted(terms: Terms, limits: Limits) -> tuple[tuple[Selection, ...], tuple[Finding, ...]]:
    """Returns the request as NVIDIA's config leaves it. Ignoring that would reopen a hole that it closed."""
    if mounted := [name for name in _mounted_ids(terms.spec, limits) if not name.startswith("imex/")]:
        return _selections(name for name in mounted if "/" not in name), ()
    if not (limits.variables_accepted or _is_trusted(terms)):
        ignored = _ignored(str(terms.selections[0]), f"{toolkit.VARIABLES} = false")
        return (), (
            ignored if terms.stance.gives else ignored._replace(check=REQUEST_READING.meaning(REMARK)),
        )
    swarm = [terms.env[name] for name in limits.swarm_variables if name in terms.env]
    return _selections(swarm) if swarm else terms.selections, ()


def _selections(words: Iterable[str]) -> tuple[Selection, ...]:
    return tuple(filter(None, [NVIDIA.parse(VARIABLE, ",".join(words))]))


def _ignored(subject: str, setting: str) -> Finding:
    return REQUEST_READING.finding(subject, f"it is ignored: NVIDIA's config.toml sets {setting}")


def read_options(terms: Terms, limits: Limits) -> Options:
    written = frozenset(word.lower() for word in terms.words(CAPABILITIES_VARIABLE))
    wanted = frozenset(CAPABILITIES) if "all" in written else written or frozenset(("compute", "utility"))
    capabilities = wanted if limits.capabilities is None else wanted & limits.capabilities
    findings = []
    if unknown := sorted(written - {"all", *CAPABILITIES}):
        text, remedy = (
            f"unknown capability {shorten(', '.join(unknown))}",
            f"some of: all, {', '.join(CAPABILITIES)}",
        )
        findings.append(BAD_REQUEST.finding(CAPABILITIES_VARIABLE, text, remedy))
    elif barred := sorted(written - capabilities - {"all"}):
        text = f"NVIDIA's config.toml leaves {', '.join(barred)} out of {toolkit.CAPABILITIES}"
        findings.append(
            BAD_REQUEST.finding(CAPABILITIES_VARIABLE, text, "ask for fewer, or ask the admin to add them")
        )
    channels, about_channels = _imex_channels(terms, limits)
    roles, about_roles = _mig_roles(terms)
    return Options(written, capabilities, channels, roles, (*findings, *about_channels, *about_roles))


def _imex_channels(terms: Terms, limits: Limits) -> tuple[tuple[int, ...], list[Finding]]:
    words = [
        name.removeprefix("imex/") for name in _mounted_ids(terms.spec, limits) if name.startswith("imex/")
    ]
    if limits.imex_ignored or not words:
        # In the toolkit too, a bare `all` gives no channel.
        words = [word for word in terms.words(IMEX_VARIABLE) if word.lower() not in ("all", "none", "void")]
        if words and (limits.imex_ignored or not (limits.variables_accepted or _is_trusted(terms))):
            setting = (
                f"{toolkit.IGNORE_IMEX} = true" if limits.imex_ignored else f"{toolkit.VARIABLES} = false"
            )
            return (), [_ignored(IMEX_VARIABLE, setting)]
    valid = [word for word in words if word.isdecimal() and len(word) < 8 and int(word) <= _MAX_IMEX_CHANNEL]
    remedy = f"a number up to {_MAX_IMEX_CHANNEL}"
    wrong = (shorten(word) for word in words if word not in valid)
    return tuple(map(int, valid)), [
        BAD_REQUEST.finding(IMEX_VARIABLE, f"{w!r} is not a channel", remedy) for w in wrong
    ]


def _mig_roles(terms: Terms) -> tuple[tuple[str, ...], list[Finding]]:
    roles, findings = [], []
    for role in ("config", "monitor"):
        variable = f"NVIDIA_MIG_{role.upper()}_DEVICES"
        words = [word.lower() for word in terms.words(variable)]
        if words == ["all"] and _is_trusted(terms):
            roles.append(role)
        elif words:
            text = "it takes only `all`, and only with CAP_SYS_ADMIN"
            findings.append(BAD_REQUEST.finding(variable, text, "--cap-add SYS_ADMIN"))
    return tuple(roles), findings
