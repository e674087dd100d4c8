"""Read what a GPU needs beside its own node: control nodes, switches and the driver's files."""

from collections.abc import Iterator

from devhook.families.nvidia import GPU_SET_UP, NVIDIA
from devhook.families.nvidia.driver import find_driver
from devhook.families.nvidia.files import read_files
from devhook.families.nvidia.gpus import Gpu
from devhook.families.nvidia.nodes import MAJOR, Nodes
from devhook.families.nvidia.request import IMEX_VARIABLE, Options
from devhook.host import Host
from devhook.host.nodes import character_major, existing_node, read_node, sysfs_node, udev_remedy
from devhook.model.checks import DRIVER_FILES, unreadable
from devhook.model.device import Node
from devhook.model.grant import Edits, Terms

# Each variable that can be `enabled`, with its driver's name in /proc/devices and the way to load that.
SWITCHES = {
    "NVIDIA_GDRCOPY": ("gdrdrv", "systemctl start gdrdrv"),
    "NVIDIA_GDS": ("nvidia-fs", "modprobe nvidia_fs"),
    "NVIDIA_NVSWITCH": ("nvidia-nvswitch", "modprobe nvidia"),
}
_IMEX_CHANNELS = "/dev/nvidia-caps-imex-channels"
NVSWITCHES = "/proc/driver/nvidia-nvswitch/devices"


def read_support(nodes: Nodes, terms: Terms, options: Options) -> Edits:
    """Returns what any request for GPUs gets, even `none`."""
    stance = terms.stance
    found = [(NVIDIA.every_device, node) for node in _control_nodes(nodes, options, stance.gives)]
    if stance.asker:
        found += [(IMEX_VARIABLE, node) for node in _imex_nodes(nodes.host, options)]
    if not stance.gives:
        return Edits(tuple(found))
    if terms.caller.is_unprivileged and "compute" in options.capabilities and not terms.spec.given.whole_dev:
        found += [(NVIDIA.every_device, node) for node in _jobs_own_nodes(nodes.host, options)]
    for role in options.mig_roles:
        found.append((f"NVIDIA_MIG_{role.upper()}_DEVICES", nodes.capability(f"mig/{role}")))
    edits = Edits(tuple(found), findings=options.findings)
    if gives_files(terms):
        edits += read_files(find_driver(nodes.host, str(terms.settings["driver_root"])), options)
    return edits + _video_nodes(nodes, terms, options)


def gives_files(terms: Terms) -> bool:
    stance, mode = terms.stance, terms.settings["mode"]
    is_left = mode == "verify" or (mode == "auto" and stance.beside_tool)
    return stance.gives and bool(terms.settings["libraries"]) and not is_left


def _jobs_own_nodes(host: Host, options: Options) -> list[Node]:
    """Returns those that the job may open anyway. A scheduler makes it a channel, and names that nowhere."""
    channels = [] if options.imex_channels else host.entries(_IMEX_CHANNELS)
    found = (
        existing_node(host, path) for path in ("/dev/gdrdrv", *(f"{_IMEX_CHANNELS}/{c}" for c in channels))
    )
    return [node._replace(optional=True) for node in found if not node.fault]


def _video_nodes(nodes: Nodes, terms: Terms, options: Options) -> Edits:
    """The video libraries work through CUDA. A container that did not ask for that starts without it."""
    if "video" not in options.capabilities or "compute" in options.capabilities:
        return Edits()
    uvm = [nodes.uvm("/dev/nvidia-uvm", 0), nodes.uvm("/dev/nvidia-uvm-tools", 1)]
    lacking = [n for n in uvm if n.fault and not (n.made_by and n.absent and not terms.caller.has_waited)]
    return Edits(
        tuple((NVIDIA.every_device, node._replace(optional=True)) for node in uvm if node not in lacking),
        findings=tuple(DRIVER_FILES.finding(NVIDIA.every_device, n.fault, n.remedy) for n in lacking[:1]),
    )


def _control_nodes(nodes: Nodes, options: Options, injecting: bool) -> Iterator[Node]:
    yield nodes.made("/dev/nvidiactl", f"{MAJOR}:255", "-c", "255")
    computes = "compute" in options.capabilities
    if computes or not injecting:
        # Where another tool gives an optional node, it is checked.
        yield nodes.uvm("/dev/nvidia-uvm", 0)._replace(optional=not computes)
        yield nodes.uvm("/dev/nvidia-uvm-tools", 1)._replace(optional=not injecting)
    if "display" in options.capabilities:
        modeset = nodes.made("/dev/nvidia-modeset", f"{MAJOR}:254", "-m")
        # A headless host's driver has no modeset module, and `all` means all that there is.
        if "display" in options.written or not modeset.absent:
            yield modeset._replace(optional=not injecting, extra="display" in options.written)


def _imex_nodes(host: Host, options: Options) -> Iterator[Node]:
    major = character_major(host, "nvidia-caps-imex-channels") if options.imex_channels else ""
    for channel in options.imex_channels:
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
            # Some device plugins set these for every container, and the toolkit passes over them.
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
