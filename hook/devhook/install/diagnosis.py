"""Whether each engine would really call the hook."""

import os
import shlex
import stat
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from devhook.errors import BadInput
from devhook.formats.documents import load_json
from devhook.formats.schema import TEXT, array, whole
from devhook.install import ENGINES, UNPRIVILEGED, apptainer, containerd, docker, podman
from devhook.install.changes import LEDGER, is_ledger_open
from devhook.install.engines import OCI_ENGINES, enroot_hooks, is_installed
from devhook.install.guards import ENROOT_HOOK, HOOK_JSON, OCI_GUARD, command_of, is_current
from devhook.install.stock_hooks import RIVAL, broken_gpu_hook, is_active_hook
from devhook.linux.files import parents, read_attribute
from devhook.linux.process import is_host_root
from devhook.model.checks import SET_UP, SET_UP_ADVICE, Finding
from devhook.policy import CLUSTER_POLICY, POLICY_PATH, policy_files
from devhook.records.agents import ban_finding, connected_runtimes, noted_ban, served_runtimes

_HOOK_FILE = whole(
    version={"type": "string", "enum": ["1.0.0"]},
    hook=whole(path=TEXT),
    when={"type": "object"},
    stages=array(TEXT),
)
_NOBODY = 65534
OPEN_POLICY = f"chmod a+rX {os.path.dirname(POLICY_PATH)} {POLICY_PATH}, and policy.d likewise"


def wiring_findings(engines: list[str] | None) -> tuple[list[str], list[Finding]]:
    """The engines that call the hook, and what is wrong."""
    wired, findings, by_agent = list[str](), [], served_runtimes()
    connected = connected_runtimes()
    if not engines and _is_agents_copy():
        # The chart was never meant to wire in another engine.
        if not connected:
            return [], [_no_agent()]
        engines, wired = connected, [each for each in by_agent if each not in ENGINES]
    for engine in (each for each in ENGINES if (each in engines if engines else _is_used(each, connected))):
        faults = [] if engine in by_agent else list(wiring_faults(engine))
        if faults and engine in connected and (key := noted_ban(engine)):
            findings.append(ban_finding(engine, key))
            continue
        # Many a site has Apptainer beside the engine that its jobs use.
        is_spare = engine == "apptainer" and not engines
        findings += [
            (SET_UP_ADVICE if is_spare else SET_UP).finding(engine, fault, f"devhook install {engine}")
            for fault in faults
        ]
        beyond = (
            docker.findings_beyond_files()
            if engine == "docker" and not faults and engine not in by_agent
            else []
        )
        findings += beyond
        wired += [] if faults or beyond else [engine]
        if engine == "enroot" and (broken := broken_gpu_hook(enroot_hooks())):
            findings.append(SET_UP.finding(engine, *broken))
        if engine in ("containerd", "docker") or engine in by_agent:
            continue  # No guard is involved, and only root starts containers.
        for text in () if faults else _outdated(engine):
            findings.append(SET_UP_ADVICE.finding(engine, text, f"devhook install {engine}"))
        if engine != "crio" and is_policy_closed():
            # A site may run podman only as root.
            check = SET_UP if engine in UNPRIVILEGED else SET_UP_ADVICE
            findings.append(check.finding(engine, f"users cannot read {POLICY_PATH}", OPEN_POLICY))
    if not (wired or findings):
        text, remedy = (
            "none of podman, CRI-O, Docker, enroot and Apptainer is installed",
            "install one, or use the Helm chart, `devhook install containerd`, devhook-runtime or CDI",
        )
        findings.append(SET_UP_ADVICE.finding("engines", text, remedy))
    if is_ledger_open():
        text = f"anyone can read {LEDGER}, which has copies of the files that `install` edited"
        findings.append(SET_UP_ADVICE.finding("engines", text, "devhook install"))
    return wired, findings


def _is_agents_copy() -> bool:
    return os.path.exists(f"{os.path.dirname(sys.executable)}/{CLUSTER_POLICY}")


def _no_agent() -> Finding:
    if not is_host_root():
        return SET_UP_ADVICE.finding(
            "agent", "only root can tell whether it is connected", "run this as root"
        )
    remedy = "read the log of its pod, and see that the runtime has NRI turned on"
    return SET_UP.finding("agent", "it is connected to no runtime, so it checks no pod", remedy)


def _outdated(engine: str) -> Iterator[str]:
    guard = guard_in_use(engine)
    if engine == "apptainer":
        yield from apptainer.outdated(guard)
    elif not is_current(ENROOT_HOOK if engine == "enroot" else OCI_GUARD, read_attribute(guard)):
        yield f"{guard} is another version's or was edited, and may skip containers"
    if engine == "podman":
        yield from podman.runtime_faults()


def _is_used(engine: str, by_agent: list[str]) -> bool:
    """containerd is on many hosts for Docker's sake alone."""
    if engine in by_agent:
        return True
    if engine == "docker":
        return docker.is_used()
    return containerd.was_installed() if engine == "containerd" else is_installed(engine)


def wiring_faults(engine: str) -> Iterator[str]:
    if engine in ("containerd", "docker"):
        yield from (containerd if engine == "containerd" else docker).wiring_faults()
        return
    try:
        guard = guard_in_use(engine)
    except BadInput as error:
        yield str(error)
        return
    command = apptainer.command_of(guard) if engine == "apptainer" else command_of(read_attribute(guard))
    for path in (guard, *command[:1]):
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            yield f"{path} is {'not executable' if os.path.exists(path) else 'missing'}"
            return
    if not command:
        yield f"{guard} does not run devhook"
    elif failure := why_it_cannot_run(command, engine):
        yield failure
    if engine == "enroot" and is_active_hook(stock := f"{enroot_hooks()}/{RIVAL}"):
        yield f"the stock hook {stock} is active"
    if oci := OCI_ENGINES.get(engine):
        read = oci.hook_directories()
        for directory in oci.hook_directories(with_drop_in=False):
            if directory not in read:
                yield f"{oci.drop_in} is out of date, and turns off the hooks in {directory}"


def guard_in_use(engine: str) -> str:
    if engine == "enroot":
        return f"{enroot_hooks()}/{ENROOT_HOOK}"
    if engine == "apptainer":
        return apptainer.launcher_in_use()
    path = OCI_ENGINES[engine].hook_file()
    if not path:
        directories = ", ".join(OCI_ENGINES[engine].hook_directories()) or "nowhere"
        raise BadInput(f"it reads hooks from {directories}, with no {HOOK_JSON}")
    document = load_json(path, _HOOK_FILE)
    in_time = {"prestart", "createRuntime"} & set(document["stages"])
    if document["when"] != {"always": True} or not in_time:
        raise BadInput(f"{path} does not run the hook at every container's prestart")
    return str(document["hook"]["path"])


def is_policy_closed() -> bool:
    if not is_host_root():
        return False
    # A closed directory stops users even if it is empty, since they cannot tell that it is.
    top, drop_ins = os.path.dirname(POLICY_PATH), f"{POLICY_PATH.removesuffix('.toml')}.d"
    probes = (
        ["/bin/cat", *policy_files()],
        ["/bin/ls", "-d", f"{top}/."] if os.path.isdir(top) else [],
        ["/bin/ls", drop_ins] if os.path.isdir(drop_ins) else [],
    )
    return any(argv[1:] and not _succeeds(argv, True)[0] for argv in probes)


def closed_directory(path: str) -> str:
    """The first on the way to a path that users cannot enter, or ""."""
    existing = filter(os.path.isdir, parents(path))
    return next((each for each in existing if not os.stat(each).st_mode & stat.S_IXOTH), "")


def why_it_cannot_run(command: list[str], engine: str) -> str:
    """Try it as the engine will: with no environment, and for some engines as a user."""
    as_user = engine in UNPRIVILEGED and is_host_root()
    worked, said = _succeeds([*command, "--version"], as_user)
    return "" if worked else f"{'users' if as_user else 'it'} cannot run {shlex.join(command)}: {said}"


def _succeeds(argv: list[str], as_user: bool) -> tuple[bool, str]:
    identity: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if as_user else {}
    try:
        done = subprocess.run(argv, env={}, cwd="/", capture_output=True, timeout=20, **identity)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
