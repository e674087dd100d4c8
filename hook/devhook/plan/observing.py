"""Read what the checks need of the devices that a container has, and of its image."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from devhook.families import family_named
from devhook.health.condition import Condition
from devhook.host import Host
from devhook.model.caller import BY_VARIABLE
from devhook.model.checks import HOST, Finding, in_flux, unreadable
from devhook.model.device import Device, Node
from devhook.model.grant import Grant, Observation

if TYPE_CHECKING:
    from devhook.linux.image import Image

# Returns the container's image with a fresh budget of work, or None if it cannot be looked at.
ImageSource = Callable[[], "Image | None"]


def observe(
    condition: Condition,
    grant: Grant,
    held: tuple[Device, ...],
    open_image: ImageSource,
    findings: tuple[Finding, ...] = (),
) -> Observation:
    steps = family_named(grant.family).steps()
    # `list` shows a device's details even if no container could have it.
    devices = grant.choice.named if grant.terms.surveying else held
    details = steps.read_details(condition.host, grant, devices) if devices else {}
    seen = Observation(grant, held, details, findings=findings, condition=condition.of(grant, held))
    if steps.fit_image and (held or grant.edits.files) and not grant.terms.surveying:
        return seen._replace(image=steps.fit_image(open_image(), seen))
    return seen


def read_changes(host: Host, seen: Observation) -> list[Finding]:
    """Asks the kernel again, last of all, whether it still has what the container's variables asked for."""
    try:
        return list(_changes(host, seen)) if seen.terms.stance.asker == BY_VARIABLE else []
    except OSError as error:
        return [unreadable(HOST, error)]


def _changes(host: Host, seen: Observation) -> Iterator[Finding]:
    grant = seen.grant
    unasked = {audit.device for audit in grant.audits if audit.origin != BY_VARIABLE}
    devices = [device for device in seen.held if device not in unasked]
    audits = (audit for audit in grant.audits if audit.device in devices)
    audited = [(a.device.label, node) for a in audits for node in a.nodes if not node.extra]
    for subject, node in (*grant.edits.nodes, *audited):
        if not _is_still_listed(host, node):
            yield in_flux(subject, f"the kernel no longer has {node.path}")
    for device in devices:
        if device.driver_link and not device.faults and not host.readlink(device.driver_link):
            yield in_flux(device.label, "it has lost its driver")
    if devices:
        yield from family_named(grant.family).steps().read_changes(host, seen.scan, devices)


def _is_still_listed(host: Host, node: Node) -> bool:
    if node.witness is None:
        return True
    file, line = node.witness
    text = host.read(file)
    return text == line or line.split() in map(str.split, text.splitlines())
