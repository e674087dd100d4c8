"""Read what a GPU needs beside its own node: control nodes, switches and the driver's files."""

from collections.abc import Iterator

from devhook.families.nvidia import GPU_SET_UP, NVIDIA
from devhook.families.nvidia.driver import find_driver
from devhook.families.nvidia.files import read_files
from devhook.families.nvidia.gpus import Gpu
from devhook.families.nvidia.nodes import MAJOR, Nodes
from devhook.families.nvidia.request import IMEX_VARIABLE, Wishes, toolkit_serves
from devhook.host import Host
from devhook.host.nodes import character_major, existing_node, read_node, sysfs_node, udev_remedy
from devhook.model.checks import DRIVER_FILES, unreadable
from devhook.model.device import Node
from devhook.model.grant import INJECT, OBSERVE, Edits, Terms

# Each variable that can be `enabled`, with its driver's name in /proc/devices and the way to load that.
SWITCHES = {
    "NVIDIA_GDRCOPY": ("gdrdrv", "systemctl start gdrdrv"),
    "NVIDIA_GDS": ("nvidia-fs", "modprobe nvidia_fs"),
    "NVIDIA_NVSWITCH": ("nvidia-nvswitch", "modprobe nvidia"),
}
_IMEX_CHANNELS = "/dev/nvidia-caps-imex-channels"
NVSWITCHES = "/proc/driver/nvidia-nvswitch/devices"


def read_support(nodes: Nodes, terms: Terms, wishes: Wishes, mode: str) -> Edits:
    """What any request for GPUs gets, even `none`."""
    found = [(NVIDIA.every_device, node) for node in _control_nodes(nodes, wishes, mode)]
    if mode != OBSERVE:
        found += [(IMEX_VARIABLE, node) for node in _imex_nodes(nodes.host, wishes)]
    if mode != INJECT:
        return Edits(tuple(found))
    if terms.target.under_enroot and "compute" in wishes.capabilities and not terms.target.given.whole_dev:
        found += [(NVIDIA.every_device, node) for node in _stock_hooks_nodes(nodes.host, wishes)]
    for role in wishes.mig_roles:
        found.append((f"NVIDIA_MIG_{role.upper()}_DEVICES", nodes.capability(f"mig/{role}")))
    files = Edits()
    by_toolkit = terms.settings["mode"] == "auto" and toolkit_serves(terms)
    if terms.settings["libraries"] and terms.settings["mode"] != "verify" and not by_toolkit:
        files = read_files(find_driver(nodes.host, terms.settings["driver_root"]), wishes)
    video = _video_nodes(nodes, terms, wishes)
    return Edits((*found, *video.nodes), files.files, (*wishes.findings, *files.findings, *video.findings))


def _stock_hooks_nodes(host: Host, wishes: Wishes) -> list[Node]:
    """Those that enroot's own hook gives unasked. Slurm makes a channel for the job, and names it nowhere."""
    channels = [] if wishes.imex_channels else host.entries(_IMEX_CHANNELS)
    found = (
        existing_node(host, path) for path in ("/dev/gdrdrv", *(f"{_IMEX_CHANNELS}/{c}" for c in channels))
    )
    return [node._replace(optional=True) for node in found if not node.fault]


def _video_nodes(nodes: Nodes, terms: Terms, wishes: Wishes) -> Edits:
    """The video libraries work through CUDA. A container that did not ask for that starts without it."""
    if "video" not in wishes.capabilities or "compute" in wishes.capabilities:
        return Edits()
    uvm = [nodes.uvm("/dev/nvidia-uvm", 0), nodes.uvm("/dev/nvidia-uvm-tools", 1)]
    lacking = [n for n in uvm if n.fault and not (n.made_by and n.absent and not terms.target.has_waited)]
    return Edits(
        tuple((NVIDIA.every_device, node._replace(optional=True)) for node in uvm if node not in lacking),
        findings=tuple(DRIVER_FILES.finding(NVIDIA.every_device, n.fault, n.remedy) for n in lacking[:1]),
    )


def _control_nodes(nodes: Nodes, wishes: Wishes, mode: str) -> Iterator[Node]:
    yield nodes.made("/dev/nvidiactl", f"{MAJOR}:255", "-c", "255")
    computes, injecting = "compute" in wishes.capabilities, mode == INJECT
    if computes or not injecting:
        # Where another tool gives an optional node, it is checked.
        yield nodes.uvm("/dev/nvidia-uvm", 0)._replace(optional=not computes)
        yield nodes.uvm("/dev/nvidia-uvm-tools", 1)._replace(optional=not injecting)
    if "display" in wishes.capabilities:
        modeset = nodes.made("/dev/nvidia-modeset", f"{MAJOR}:254", "-m")
        # A headless host's driver has no modeset module, and `all` means all that there is.
        if "display" in wishes.written or not modeset.absent:
            yield modeset._replace(optional=not injecting, extra="display" in wishes.written)


def _imex_nodes(host: Host, wishes: Wishes) -> Iterator[Node]:
    major = character_major(host, "nvidia-caps-imex-channels") if wishes.imex_channels else ""
    for channel in wishes.imex_channels:
        # A channel separates one tenant's memory from another's, so only the admin makes one.
        path = f"{_IMEX_CHANNELS}/channel{channel}"
        remedy = f"as the admin: mknod -m 666 {path} c {major or 'MAJOR'} {channel}"
        yield read_node(host, path, f"{major}:{channel}", remedy)._replace(extra=True)


def read_switches(nodes: Nodes, terms: Terms) -> Edits:
    found, findings = [], []
    for variable, (name, load) in SWITCHES.items():
        if terms.env.get(variable) != "enabled":
            continue
        if major := character_major(nodes.host, name):
            found += [
                (variable, node._replace(extra=True)) for node in _switch_nodes(nodes, name, major, load)
            ]
        else:
            # Some device plugins set these for every pod, and the toolkit passes over them.
            findings.append(
                GPU_SET_UP.finding(variable, f"this host has no {name} driver, so it gives nothing", load)
            )
    return Edits(tuple(found), findings=tuple(findings))


def _switch_nodes(nodes: Nodes, name: str, major: str, load: str) -> list[Node]:
    host = nodes.host
    if name == "gdrdrv":
        return [read_node(host, "/dev/gdrdrv", f"{major}:0", load)]
    suffixes = (entry.removeprefix(name) for entry in host.entries("/dev") if entry.startswith(name))
    present = list(filter(str.isdecimal, suffixes))
    if name == "nvidia-fs":
        return [
            read_node(host, f"/dev/{name}{minor}", f"{major}:{minor}", load) for minor in present or ["0"]
        ]
    minors = {"ctl": "255"} | {n: n for n in [*map(str, range(len(host.entries(NVSWITCHES)))), *present]}
    return [
        nodes.made(f"/dev/{name}{end}", f"{major}:{minor}", "-s", "-c", minor)
        for end, minor in minors.items()
    ]


def read_drm(host: Host, gpu: Gpu, label: str) -> Edits:
    try:
        names = [name for name in host.entries(f"{gpu.path}/drm") if name.startswith(("card", "renderD"))]
    except OSError as error:
        return Edits(findings=(unreadable(label, error),))
    found = (
        sysfs_node(host, f"/dev/dri/{n}", f"{gpu.path}/drm/{n}", udev_remedy("drm"), optional=True)
        for n in names
    )
    return Edits(tuple((label, node) for node in found))
