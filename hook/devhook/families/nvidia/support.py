"""What a GPU needs beside its own node: control nodes, switches and the driver's files."""

from __future__ import annotations

from devhook.errors import BadInput, cannot_read, shorten
from devhook.inventory import driver, nvidia, toolkit
from devhook.inventory.model import Node
from devhook.inventory.nvidia import made_node, major

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.plan.planning import Planning

CAPABILITIES = ("compute", "compat32", "display", "graphics", "ngx", "utility", "video")

_SUBJECT = "every GPU"
_MAX_IMEX_CHANNEL = 2**20 - 1


def _capabilities(planning: Planning) -> tuple[set[str], set[str]]:
    """As written, and with `all` spelled out."""
    written = {word.lower() for word in planning.request.words("NVIDIA_DRIVER_CAPABILITIES")}
    wanted = set(CAPABILITIES) if "all" in written else written or set(planning.target.default_capabilities)
    try:
        supported = planning.inventory.toolkit_limits().capabilities
    except (OSError, BadInput):
        supported = None  # That has already refused a start that injects.
    return written, wanted if supported is None else wanted & supported


def essential_nodes(planning: Planning) -> list[Node]:
    host = planning.host
    nodes = [made_node(host, "/dev/nvidiactl", f"{nvidia.MAJOR}:255", "-c", "255")]
    if "compute" in _capabilities(planning)[1]:
        nodes.append(_uvm_node(host, "/dev/nvidia-uvm", 0))
    return nodes


def _uvm_node(host: Host, path: str, minor: int) -> Node:
    node = made_node(host, path, f"{major(host, 'nvidia-uvm')}:{minor}", "-u", "-c", "0")
    node.witness = "/proc/devices", f"{node.major} nvidia-uvm"
    return node


def add_support(planning: Planning, gpus: list[nvidia.Gpu]) -> None:
    host = planning.host
    written, capabilities = _capabilities(planning)
    if unknown := sorted(written - {"all", *CAPABILITIES}):
        text = f"unknown capability {shorten(', '.join(unknown))}"
        planning.refuse("NVIDIA_DRIVER_CAPABILITIES", text, f"some of: all, {', '.join(CAPABILITIES)}")
    elif barred := sorted(written - capabilities - {"all"}):
        text = f"NVIDIA's config.toml leaves {', '.join(barred)} out of {toolkit.CAPABILITIES}"
        planning.refuse("NVIDIA_DRIVER_CAPABILITIES", text, "ask for fewer, or ask the admin to add them")
    nodes = essential_nodes(planning)
    if "compute" in capabilities:
        nodes.append(_uvm_node(host, "/dev/nvidia-uvm-tools", 1))
    if "display" in capabilities:
        modeset = made_node(host, "/dev/nvidia-modeset", f"{nvidia.MAJOR}:254", "-m")
        # A headless host's driver has no modeset module, and `all` means all that there is.
        if "display" in written or not modeset.absent:
            nodes.append(modeset)
    planning.add_nodes(_SUBJECT, nodes)
    if capabilities & {"display", "graphics"}:
        for gpu in gpus:
            planning.add_nodes(gpu.label, gpu.drm_nodes(host))
    if gpus:
        _add_switches(planning)
    _add_imex_channels(planning)
    _add_mig_management(planning)
    if planning.policy.libraries and planning.policy.nvidia_mode != "verify":
        _add_files(planning, capabilities)
    _warn_of_toolkit_features(planning, capabilities)


def _add_switches(planning: Planning) -> None:
    host, env = planning.host, planning.request.env
    if env.get("NVIDIA_GDRCOPY") == "enabled":
        node = Node(host, "/dev/gdrdrv", f"{major(host, 'gdrdrv')}:0", "systemctl start gdrdrv")
        planning.add_nodes("NVIDIA_GDRCOPY", [node])
    if env.get("NVIDIA_GDS") == "enabled":
        number = major(host, "nvidia-fs")
        nodes = [
            Node(host, f"/dev/nvidia-fs{minor}", f"{number}:{minor}", "modprobe nvidia_fs")
            for minor in _minors(host, "nvidia-fs") or ["0"]
        ]
        planning.add_nodes("NVIDIA_GDS", nodes)
    if env.get("NVIDIA_NVSWITCH") == "enabled":
        number = major(host, "nvidia-nvswitch")
        count = len(host.entries("/proc/driver/nvidia-nvswitch/devices"))
        minors = {"ctl": "255"} | {n: n for n in [*map(str, range(count)), *_minors(host, "nvidia-nvswitch")]}
        nodes = [
            made_node(host, f"/dev/nvidia-nvswitch{suffix}", f"{number}:{minor}", "-s", "-c", minor)
            for suffix, minor in minors.items()
        ]
        planning.add_nodes("NVIDIA_NVSWITCH", nodes)


def _minors(host: Host, prefix: str) -> list[str]:
    suffixes = (name.removeprefix(prefix) for name in host.entries("/dev") if name.startswith(prefix))
    return [suffix for suffix in suffixes if suffix.isdecimal()]


def _add_imex_channels(planning: Planning) -> None:
    variable, host = "NVIDIA_IMEX_CHANNELS", planning.host
    words = _accepted_channels(planning, variable)
    number = major(host, "nvidia-caps-imex-channels") if words else ""
    for word in words:
        if not (word.isdecimal() and len(word) < 8 and int(word) <= _MAX_IMEX_CHANNEL):
            planning.refuse(
                variable, f"{shorten(word)!r} is not a channel", f"a number up to {_MAX_IMEX_CHANNEL}"
            )
            continue
        # A channel separates one tenant's memory from another's, so only the admin makes one.
        path = f"/dev/nvidia-caps-imex-channels/channel{int(word)}"
        remedy = f"as the admin: nvidia-modprobe -i {int(word)}:1"
        planning.add_nodes(variable, [Node(host, path, f"{number}:{int(word)}", remedy)])


def _accepted_channels(planning: Planning, variable: str) -> list[str]:
    limits, target = planning.inventory.toolkit_limits(), planning.target
    mounted = [name.removeprefix("imex/") for name in target.mounted_gpu_ids if name.startswith("imex/")]
    if mounted and limits.mounts_accepted and not limits.imex_ignored:
        return mounted
    # In the toolkit too, a bare `all` gives no channel.
    words = [word for word in planning.request.words(variable) if word.lower() not in ("all", "none", "void")]
    if words and (limits.imex_ignored or not (limits.variables_accepted or target.sys_admin)):
        setting = f"{toolkit.IGNORE_IMEX} = true" if limits.imex_ignored else f"{toolkit.VARIABLES} = false"
        planning.plan.warnings.append(f"{variable} is ignored: NVIDIA's config.toml sets {setting}")
        return []
    return words


def _add_mig_management(planning: Planning) -> None:
    for role in ("config", "monitor"):
        variable = f"NVIDIA_MIG_{role.upper()}_DEVICES"
        words = [word.lower() for word in planning.request.words(variable)]
        if words and (words != ["all"] or not planning.target.sys_admin):
            planning.refuse(
                variable, "it takes only `all`, and only with CAP_SYS_ADMIN", "--cap-add SYS_ADMIN"
            )
        elif words:
            planning.add_nodes(variable, [nvidia.cap_node(planning.host, f"mig/{role}")])


def _add_files(planning: Planning, capabilities: set[str]) -> None:
    installed = planning.inventory.driver()
    for capability in sorted(capabilities & driver.LIBRARIES.keys()):
        main, *_ = stems = driver.LIBRARIES[capability]
        libraries = [installed.library(stem) for stem in stems]
        programs = [installed.program(name) for name in driver.PROGRAMS.get(capability, ())]
        planning.plan.files += filter(None, libraries + programs)
        if libraries[0] is None:
            others = installed.other_versions(main)
            found = f"is version {', '.join(others)}" if others else "is not installed on the host"
            text = f"{main} {found}, and the loaded driver is {installed.version or 'of no known version'}"
            text += "".join(f"; {cannot_read(error)}" for error in installed.errors[:3])
            remedy = "install that driver's libraries, reboot after an upgrade, or set nvidia.driver_root"
            planning.by_policy("refuse" if capability == "compute" else "warn", _SUBJECT, text, remedy)


def _warn_of_toolkit_features(planning: Planning, capabilities: set[str]) -> None:
    env = planning.request.env
    unserved = sorted(capabilities - driver.LIBRARIES.keys()) if planning.policy.libraries else []
    if unserved:
        planning.plan.warnings.append(
            f"the libraries for {', '.join(unserved)} come only with NVIDIA's toolkit"
        )
    constraints = sorted(name for name in env if name.startswith("NVIDIA_REQUIRE_"))
    if constraints and env.get("NVIDIA_DISABLE_REQUIRE", "").lower() not in ("1", "t", "true"):
        planning.plan.warnings.append(f"only NVIDIA's toolkit checks {shorten(', '.join(constraints))}")
