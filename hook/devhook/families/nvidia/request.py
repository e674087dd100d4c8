"""What a container's NVIDIA variables come to, under policy and the toolkit's own limits."""

from collections.abc import Iterable
from typing import NamedTuple

from devhook.errors import NOTE, Finding, shorten
from devhook.families.nvidia import ENROOT_HOOK, NVIDIA, VARIABLE, toolkit
from devhook.families.nvidia.toolkit import Limits
from devhook.model.checks import BAD_REQUEST, REQUEST_READING
from devhook.model.grant import DEFER, INJECT, OBSERVE, START, VERIFY, Terms
from devhook.model.selection import Selection, parse_selection
from devhook.model.target import Target

OFF = "off"
CAPABILITIES = ("compute", "compat32", "display", "graphics", "ngx", "utility", "video")
CAPABILITIES_VARIABLE, IMEX_VARIABLE = "NVIDIA_DRIVER_CAPABILITIES", "NVIDIA_IMEX_CHANNELS"

_HOOKS = {*NVIDIA.oci_hooks, ENROOT_HOOK}
_CDI_HOOKS = {"nvidia-cdi-hook", "nvidia-ctk"}
_RUNTIME = "nvidia-container-runtime"
_ID_MOUNTS = "/var/run/nvidia-container-devices/"
_MAX_IMEX_CHANNEL = 2**20 - 1


class Wishes(NamedTuple):
    """What the request wants beside the GPUs."""

    # As written, and with `all` spelled out.
    written: frozenset[str]
    capabilities: frozenset[str]
    imex_channels: tuple[int, ...]
    # Of "config" and "monitor".
    mig_roles: tuple[str, ...]
    findings: tuple[Finding, ...]


def toolkit_serves(terms: Terms) -> bool:
    hooks = terms.target.earlier_hooks | terms.target.later_hooks
    if terms.by_default:
        hooks -= {ENROOT_HOOK}  # It acts only on the variable, and knows nothing of the policy.
    return _runtime_follows(terms) or not (hooks.isdisjoint(_HOOKS) and hooks.isdisjoint(_CDI_HOOKS))


def _runtime_follows(terms: Terms) -> bool:
    """The wrapper is in front of NVIDIA's runtime, which has yet to act on the variable."""
    return not terms.by_default and any(name.startswith(_RUNTIME) for name in terms.target.later_runtime)


def has_cdi_names(terms: Terms) -> bool:
    """Only a runtime knows which GPUs such names mean."""
    return any("=" in str(key) for each in terms.selections for key in each.keys)


def gpu_mode(terms: Terms) -> str:
    setting, target = terms.settings["mode"], terms.target
    if setting == OFF:
        return OFF
    if terms.purpose != START:
        return INJECT
    if not terms.selections:
        return OBSERVE
    # A CDI spec may have no hook to know it by.
    is_served = toolkit_serves(terms) or (terms.holding and has_cdi_names(terms))
    alone = setting == "auto" and not target.in_pod and not is_served
    if alone or (setting == "inject" and terms.may_inject):
        return INJECT
    return VERIFY if target.later_hooks.isdisjoint(_HOOKS) and not _runtime_follows(terms) else DEFER


def _mounted_ids(target: Target, limits: Limits) -> list[str]:
    paths = target.null_mounts if limits.mounts_accepted else ()
    return [path.removeprefix(_ID_MOUNTS) for path in paths if path.startswith(_ID_MOUNTS)]


def _variables_count(target: Target, limits: Limits) -> bool:
    # The toolkit's limits on unprivileged containers do not apply to enroot's own hook either.
    return limits.variables_accepted or target.sys_admin or target.under_enroot


def accepted(terms: Terms, limits: Limits, mode: str) -> tuple[Selection | None, tuple[Finding, ...]]:
    """The request as NVIDIA's config leaves it. Ignoring that would reopen a hole that the admin closed."""
    (selection,) = terms.selections
    if mounted := [name for name in _mounted_ids(terms.target, limits) if not name.startswith("imex/")]:
        return _selection(name for name in mounted if "/" not in name), ()
    if not _variables_count(terms.target, limits):
        ignored = _ignored(str(selection), f"{toolkit.VARIABLES} = false")
        return None, (ignored if mode == INJECT else ignored._replace(level=NOTE),)
    if swarm := [terms.env[name] for name in limits.swarm_variables if name in terms.env]:
        return _selection(swarm), ()
    return selection, ()


def _selection(words: Iterable[str]) -> Selection | None:
    return parse_selection(VARIABLE, ",".join(words), spell=NVIDIA.spell)


def _ignored(subject: str, setting: str) -> Finding:
    return REQUEST_READING.finding(subject, f"it is ignored: NVIDIA's config.toml sets {setting}")


def read_wishes(terms: Terms, limits: Limits) -> Wishes:
    written = frozenset(word.lower() for word in terms.words(CAPABILITIES_VARIABLE))
    default = ("utility",) if terms.target.under_enroot else ("compute", "utility")
    wanted = frozenset(CAPABILITIES) if "all" in written else written or frozenset(default)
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
    return Wishes(written, capabilities, channels, roles, (*findings, *about_channels, *about_roles))


def _imex_channels(terms: Terms, limits: Limits) -> tuple[tuple[int, ...], list[Finding]]:
    words = [
        name.removeprefix("imex/") for name in _mounted_ids(terms.target, limits) if name.startswith("imex/")
    ]
    if limits.imex_ignored or not words:
        # In the toolkit too, a bare `all` gives no channel.
        words = [word for word in terms.words(IMEX_VARIABLE) if word.lower() not in ("all", "none", "void")]
        if words and (limits.imex_ignored or not _variables_count(terms.target, limits)):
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
        if words == ["all"] and (terms.target.sys_admin or terms.target.under_enroot):
            roles.append(role)
        elif words:
            text = "it takes only `all`, and only with CAP_SYS_ADMIN"
            findings.append(BAD_REQUEST.finding(variable, text, "--cap-add SYS_ADMIN"))
    return tuple(roles), findings
