"""Whether a job can use the adapters that its container has."""

import errno
from collections.abc import Iterator

from devhook.errors import REFUSE, REQUEST, WARN, Finding, shorten
from devhook.families.rdma import (
    ADDRESSING,
    MELLANOX_VARIABLE,
    RDMA,
    RDMA_SET_UP,
    RDMA_VARIABLE,
    STOCK_HOOK,
    VERBS_PROVIDER,
)
from devhook.families.rdma.adapter import adapter_of
from devhook.families.rdma.choice import barred_nodes, missing_adapters, staying
from devhook.families.rdma.libraries import GID_VARIABLES, chosen_among, named_in_vain, way_to_adapters
from devhook.families.rdma.links import Link
from devhook.families.rdma.providers import Verbs, provider_for, read_verbs, what_is_lacking
from devhook.linux.image import Image
from devhook.model.checks import APP_SELECTION, HOST, LINK_DEGRADED, NOTHING_GRANTED, PORT_DOWN, WITHHELD
from devhook.model.device import Device
from devhook.model.grant import INJECT, VERIFY, Grant, Scan, Terms
from devhook.model.target import Target

_CABLING = "check the cable and the subnet manager"


def _links(grant: Grant) -> list[tuple[Device, Link]]:
    return [(device, grant.details[device.name]) for device in grant.held if device.name in grant.details]


def _takes_any(grant: Grant) -> bool:
    return any(selection.all or selection.auto for selection in grant.choice.selections)


def port_down(grant: Grant) -> Iterator[Finding]:
    links, named = _links(grant), set(grant.choice.named)
    # Many cards have a port with no cable, so those that were not named count only if all are down.
    all_down = not any(link.is_active for _, link in links)
    down = [(device, link) for device, link in links if device in named or all_down]
    if len(down) > 1 and not named:
        text = next(
            (link.error for _, link in down if link.error), f"none of the {len(down)} has an active port"
        )
        yield PORT_DOWN.finding(RDMA.every_device, text, f"ibstat; {_CABLING}")
        return
    for device, link in down:
        if not link.is_active:
            text = link.error or "it has no active port"
            yield PORT_DOWN.finding(device.label, text, f"ibstat {device.name}; {_CABLING}")
    if links and not all_down and _takes_any(grant):
        yield from too_few_ports(grant.scan, grant.terms)


def too_few_ports(scan: Scan, terms: Terms) -> Iterator[Finding]:
    adapters = (adapter for device in scan.devices if not (adapter := adapter_of(device)).manages_nvlink)
    expected = terms.expect["active_ports"]
    if expected and (found := sum(port.active for a in adapters for port in a.ports or ())) < expected:
        yield PORT_DOWN.finding(
            HOST, f"it has {found} of the {expected} expected active ports", f"ibstat; {_CABLING}"
        )


def link_degraded(grant: Grant) -> Iterator[Finding]:
    expected = grant.terms.expect["link_gbps"]
    for device, link in _links(grant) if expected else ():
        for port in link.ports:
            if 0 < port.gbps < expected and not adapter_of(device).manages_nvlink:
                text = f"its port {port.number} runs at {port.gbps:g} of the {expected} expected Gb/s"
                yield LINK_DEGRADED.finding(
                    device.label, text, f"ibstat {device.name}; reseat or change the cable"
                )


def addressing(grant: Grant) -> Iterator[Finding]:
    names = [device.name for device in grant.held]
    used = set(chosen_among(grant.terms, names))
    with_gid = {gid: set(chosen_among(grant.terms, names, [hca])) for gid, hca in GID_VARIABLES.items()}
    for device, link in _links(grant):
        if link.has_zero_guid and device.name in used:
            remedy = "give its virtual function a GUID or MAC address with `ip link set`, and bind it again"
            yield ADDRESSING.finding(device.label, "its node GUID is zero, so rdma_cm cannot connect", remedy)
        for variable in (each for each in link.empty_gids if device.name in with_gid[each]):
            text = f"{variable}={shorten(grant.terms.env[variable], 12)} names a GID that it does not have"
            finding = ADDRESSING.finding(
                device.label, text, f"unset {variable}, or take an index from ibv_devinfo -v"
            )
            yield finding._replace(fault=REQUEST)
        if link.lacks_netdev and device.name in used:
            netdev = adapter_of(device).netdevs[0]
            text = f"RoCE needs {netdev}, which is not in the container's network namespace"
            remedy = _way_to_netdev(grant.terms.target)
            yield ADDRESSING.finding(device.label, text, remedy)._replace(fault=REQUEST)


def _way_to_netdev(target: Target) -> str:
    if target.under_enroot:
        return "unset ENROOT_UNSHARE_NET"
    return f"{'hostNetwork: true' if target.in_pod else '--network host'}, or a macvlan on that netdev"


def _providers(grant: Grant) -> dict[str, Device]:
    """Each provider that the container needs, with the first adapter that needs it."""
    return {
        provider_for(adapter_of(device).driver, device.name, link.description): device
        for device, link in reversed(_links(grant))
    }


def read_image(image: Image, grant: Grant) -> Verbs | None:
    return read_verbs(image, _providers(grant)) if grant.terms.target.image_is_complete else None


def verbs_provider(grant: Grant) -> Iterator[Finding]:
    if grant.image is None:
        return
    lacks = {what_is_lacking(grant.image, provider): device for provider, device in _providers(grant).items()}
    for lack, device in lacks.items():
        if lack:
            remedy = "add rdma-core to the image: ibverbs-providers on Debian and Ubuntu, libibverbs on RHEL"
            yield VERBS_PROVIDER.finding(
                device.label, f"{lack}, so programs will not find it", remedy, cause=lack
            )
    if not any(lacks):
        for path, damage in list(grant.image.damage.items())[:1]:
            text = (
                f"{shorten(ascii(path)[1:-1])} {damage}, so its loader may not find libibverbs or a provider"
            )
            yield VERBS_PROVIDER.finding("the image", text, "rebuild the image")


def app_selection(grant: Grant) -> Iterator[Finding]:
    """NCCL and UCX fall back to TCP in silence when the device that they are told to use is absent."""
    if grant.terms.surveying or not (
        grant.held or (grant.choice.mode == INJECT and not grant.terms.by_default)
    ):
        return
    usable = {device.name for device in (*grant.held, *staying(grant))}
    for variable, missing in named_in_vain(
        grant.terms, usable, {device.name for device in grant.scan.devices}
    ):
        if missing:
            text = f"it names {shorten(', '.join(dict.fromkeys(missing)))}, which the container does not get"
            yield APP_SELECTION.finding(variable, text, "request that device too, or correct the variable")


def nothing_granted(grant: Grant) -> Iterator[Finding]:
    if grant.terms.by_default:
        return
    choice, adapters = grant.choice, [d for d in grant.scan.devices if not adapter_of(d).manages_nvlink]
    if grant.held or not adapters or not _takes_any(grant) or any(f.level == REFUSE for f in grant.findings):
        return
    scope = [device for device in choice.scope if device.nodes and not adapter_of(device).manages_nvlink]
    if choice.mode == VERIFY:
        why = "in a pod, a variable grants adapters only in the policy's allow_namespaces"
        remedy = "request the RDMA device plugin's resource, or have the admin add the namespace"
    elif not scope:
        why, remedy = "none of them is a Mellanox one", f"use {RDMA_VARIABLE}"
    elif any(device.nodes[0].denial == errno.EPERM for device in scope):
        why, remedy = "they are outside this job's cgroup", way_to_adapters(grant.terms)
    elif any(device.foreign for device in scope):
        why, remedy = "they are in another network namespace", "use the host's network, or move one in"
    elif any(map(grant.terms.denies, scope)):
        why, remedy = "policy denies them", "devhook list"
    else:
        why, remedy = "the request excludes them", "write `none` to ask for no adapter"
    text = f"the container gets none of the host's {len(adapters)} adapters: {why}"
    yield NOTHING_GRANTED.finding(" ".join(map(str, choice.selections)), text, remedy)


def expected_adapters(grant: Grant) -> Iterator[Finding]:
    """Only a warning, since a pod has what it was allocated. Where devhook injects, it refuses."""
    if grant.choice.mode == VERIFY and grant.held:
        for selection in grant.choice.selections:
            if selection.all or selection.auto:
                yield from missing_adapters(grant.scan, grant.terms, selection.variable, WARN)


def withheld_nodes(grant: Grant) -> Iterator[Finding]:
    """What gives a device may not know that policy keeps its umad or issm nodes back."""
    terms, target = grant.terms, grant.terms.target
    if target.has_every_device or not target.given.paths:
        return
    for device in grant.held:
        for node in barred_nodes(device, terms):
            if node.path in target.given.paths:
                text = f"policy does not hand out {node.path}, which the container was given"
                remedy = "run `devhook cdi` again" if target.by_cdi else "correct what grants it"
                yield WITHHELD.finding(device.label, text, remedy, level="" if target.by_cdi else WARN)


def stock_hook(grant: Grant) -> Iterator[Finding]:
    asks = not grant.terms.by_default and any(
        selection.variable == MELLANOX_VARIABLE for selection in grant.terms.selections
    )
    if asks and STOCK_HOOK in grant.terms.target.earlier_hooks:
        text = "it is still active: it takes only indices, and can add another adapter's nodes"
        yield RDMA_SET_UP.finding(f"enroot's {STOCK_HOOK}", text, "devhook install enroot")


CHECKS = (
    port_down,
    link_degraded,
    addressing,
    verbs_provider,
    app_selection,
    nothing_granted,
    expected_adapters,
    withheld_nodes,
    stock_hook,
)
