"""The OCI hook."""

from __future__ import annotations

import os

from devhook import journal
from devhook.container import OtherContainer
from devhook.documents import load_json
from devhook.entry.bundle import Bundle
from devhook.errors import BadInput
from devhook.files import document_name, read_attribute
from devhook.flow import Attempt, provide
from devhook.host import Host
from devhook.linux import process
from devhook.plan.target import Target, User
from devhook.request import NVIDIA, RDMA, VFIO, Request
from devhook.runtime_argv import RuntimeCall, option
from devhook.schemas.oci import STATE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.rdma import Port
    from devhook.schemas import Json

VM_RUNTIMES = ("kata", "krun", "runsc")
CDI_CLASSES = {"rdma": RDMA, "vfio": VFIO}


def prestart(state_path: str = "-", cdi: str = "", debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        state = load_json(state_path, STATE)
        attempt.name = state["id"]
        bundle = open_bundle(state, state_path)
        request = cdi_request(cdi) if cdi else bundle.request
        if not cdi and NVIDIA not in request.selections:
            _record_gpus_from_cdi(state, bundle)
        if not request:
            return
        bundle.validate()
        if bundle.is_for_vm() or _called_by_vm_runtime(state):
            journal.say("info", f"{request} is left to the VM runtime", attempt.name)
            return
        if RuntimeCall(_callers_argv()[1:]).command == "restore":
            from devhook.entry.restore import restore_refusal

            raise restore_refusal()
        container = _container(state, bundle)
        container.check(document_name(state_path))
        container.own_dev &= bundle.is_on_tmpfs("/dev")
        provide(attempt, request, _target(bundle, container, bool(cdi)), container, cdi or "env")

    return Attempt(debug).run(work)


def open_bundle(state: Json, state_path: str) -> Bundle:
    # Only crun puts the root in the state.
    directory, under_crun = state["bundle"], "root" in state
    if directory == "/" and under_crun:
        directory = _crun_bundle()
    # So that a state kept beside its bundle works from anywhere.
    bundle = Bundle(os.path.join(os.path.dirname(state_path), directory))
    bundle.under_crun = under_crun
    return bundle


def _crun_bundle() -> str:
    """crun 1.8 loses track of the bundle when a user namespace meets linux.devices."""
    parent = f"/proc/{os.getppid()}"
    started_in = [
        entry[4:] for entry in read_attribute(f"{parent}/environ").split("\0") if entry[:4] == "PWD="
    ]
    return os.path.join("/", *started_in, option(_callers_argv(), "bundle", "b"))


def _callers_argv() -> list[str]:
    return read_attribute(f"/proc/{os.getppid()}/cmdline").split("\0")


def cdi_request(device: str) -> Request:
    kind, _, name = device.partition("=")
    if kind not in CDI_CLASSES or not name:
        raise BadInput(f"--cdi {device}: expected rdma=NAME or vfio=NAME")
    return Request({CDI_CLASSES[kind]: name})


def _called_by_vm_runtime(state: Json) -> bool:
    """Known by its name, or by passing a thread id for the pid, as Kata does."""
    pid = state.get("pid", 0)
    caller = os.path.basename(_callers_argv()[0])
    is_thread = process.status(pid).get("Tgid", [str(pid)]) != [str(pid)]
    return is_thread or any(name in caller for name in VM_RUNTIMES)


def _container(state: Json, bundle: Bundle) -> OtherContainer:
    container = OtherContainer(state["id"], state.get("pid", 0), bundle.rootfs, bundle.credentials())
    container.cgroups_path = bundle.cgroups_path
    container.mount_label = bundle.table("linux").get("mountLabel", "")
    container.labels = bundle.labels()
    return container


def _target(bundle: Bundle, container: OtherContainer, by_cdi: bool) -> Target:
    """What the config says, corrected by the live process: a namespace may have been joined by path."""
    pid = container.pid
    filtered = process.is_host_root()
    target = bundle.target(filtered, process.memlock_limit(pid))
    if container.cgroup.is_ours:
        target.grants.rules = None
    target.by_cdi = by_cdi
    if process.shares_namespace(pid, "user"):
        target.user = User(container.user)
    else:
        target.user = User(container.user, process.id_map(pid, "uid"), process.id_map(pid, "gid"))
    if container.user.groups is None or read_attribute(f"/proc/{pid}/setgroups") == "deny":
        target.user.groups.update(os.getgroups())
    target.own_network = not process.shares_namespace(pid, "net")
    if target.own_network and (by_cdi or bundle.request.selections.keys() - {VFIO}):
        target.rdma_view = _rdma_view(pid)
    return target


def _rdma_view(pid: int) -> dict[str, list[Port]] | None:
    """The RDMA devices in a process's network namespace, or None where all namespaces share them."""
    from devhook.inventory import rdma
    from devhook.linux import syscalls
    from devhook.linux.child import run_in_child

    host = Host()

    def look() -> dict[str, list[Port]]:
        # sysfs shows the namespace of whoever mounted it, and the container's /sys may be the host's.
        process.enter(pid, *(("net",) if process.is_host_root() else ("user", "net")))
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.mount("", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
        flags = syscalls.MS_RDONLY | syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
        syscalls.mount("sysfs", "/sys", "sysfs", flags)
        return {name: rdma.read_ports(host, f"{rdma.CLASS}/{name}") for name in host.entries(rdma.CLASS)}

    return run_in_child(look) if rdma.is_exclusive(host) else None


def _record_gpus_from_cdi(state: Json, bundle: Bundle) -> None:
    """NVIDIA's CDI path sets its variable to void. Such a container is only noted, and never refused."""
    if "void" not in bundle.request.words(NVIDIA):
        return
    from devhook.inventory import Inventory
    from devhook.records import record_grant

    try:
        bundle.validate()
        paths = bundle.target(rootful=False).grants.paths
        gpus = Inventory(Host()).gpus()
        held = [d for gpu in gpus for d in (gpu, *gpu.migs) if d.nodes and d.nodes[0].path in paths]
        record_grant(_container(state, bundle), held, "nvidia-cdi")
    except (BadInput, OSError, ValueError):
        pass
