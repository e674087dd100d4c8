"""Whether a job can address its adapters, and its image can drive them."""

from collections.abc import Iterator

from devhook.errors import REQUEST, shorten
from devhook.families.covers import given_against_policy
from devhook.families.rdma import ADDRESSING, VERBS_PROVIDER
from devhook.families.rdma.adapter import adapter_of
from devhook.families.rdma.choice import MANAGEMENT
from devhook.families.rdma.libraries import GID_VARIABLES, chosen_among
from devhook.families.rdma.links import addresses_of
from devhook.families.rdma.providers import provider_for, read_verbs, what_is_lacking
from devhook.linux.image import Image
from devhook.model.checks import Finding
from devhook.model.grant import Edits, Observation


def addressing(seen: Observation) -> Iterator[Finding]:
    terms, names = seen.terms, {device.name for device in seen.held}
    used, by_request = chosen_among(terms, names), ADDRESSING.blaming(REQUEST)
    for device, link in seen.links:
        found = addresses_of(link)
        if found.has_zero_guid and device.name in used:
            remedy = "give its virtual function a GUID or MAC address with `ip link set`, and bind it again"
            yield device.finding(ADDRESSING, "its node GUID is zero, so rdma_cm cannot connect", remedy)
        for variable in found.empty_gids:
            if device.name in chosen_among(terms, names, [GID_VARIABLES[variable]]):
                text = f"{variable}={shorten(terms.env[variable], 12)} names a GID that it does not have"
                yield device.finding(
                    by_request, text, f"unset {variable}, or take an index from ibv_devinfo -v"
                )
        if found.lacks_netdev and device.name in used:
            netdev = adapter_of(device).netdevs[0]
            text = f"RoCE needs {netdev}, which is not in the container's network namespace"
            yield device.finding(by_request, text, terms.caller.advice.network)


def verbs_provider(image: Image | None, seen: Observation) -> Edits:
    if not (image and seen.terms.spec.image_is_complete):
        return Edits()
    # Each provider that the container needs, with the first adapter that needs it.
    providers = {
        provider_for(adapter_of(device).driver, device.name, addresses_of(link).description): device
        for device, link in reversed(seen.links)
    }
    verbs = read_verbs(image, providers)
    lacks = {what_is_lacking(verbs, provider): device for provider, device in providers.items()}
    remedy = "add rdma-core to the image: ibverbs-providers on Debian and Ubuntu, libibverbs on RHEL"
    findings = [
        device.finding(VERBS_PROVIDER, f"{lack}, so programs will not find it", remedy, lack)
        for lack, device in lacks.items()
        if lack
    ]
    for path, damage in [] if findings else list(verbs.damage.items())[:1]:
        text = f"{shorten(ascii(path)[1:-1])} {damage}, so its loader may not find libibverbs or a provider"
        findings.append(VERBS_PROVIDER.finding("the image", text, "rebuild the image"))
    return Edits(findings=tuple(findings))


def withheld_nodes(seen: Observation) -> Iterator[Finding]:
    """What gives a device may not know that policy keeps its umad or issm nodes back."""
    terms = seen.terms
    barred = tuple(role for role in MANAGEMENT if terms.settings[role] == "never")
    for device in seen.held if barred and not terms.spec.has_every_device else ():
        yield from given_against_policy(device, [n for n in device.nodes if n.name.startswith(barred)], terms)
