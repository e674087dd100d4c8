"""Whether each engine would really call the hook."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from typing import Any

from devhook.documents import load_json
from devhook.entry.enroot import STOCK_HOOK, is_active_hook
from devhook.errors import BadInput
from devhook.files import read_attribute
from devhook.health import Finding
from devhook.linux.process import is_host_root
from devhook.policy import POLICY_PATH
from devhook.schemas import TEXT, array, whole
from devhook.wiring import ENROOT_HOOK, HOOK_JSON, command_of
from devhook.wiring.engines import ENGINES, OCI_ENGINES, enroot_hooks, is_installed

_HOOK_FILE = whole(
    version={"type": "string", "enum": ["1.0.0"]},
    hook=whole(path=TEXT),
    when={"type": "object"},
    stages=array(TEXT),
)
_NOBODY = 65534
OPEN_POLICY = f"chmod a+rX {os.path.dirname(POLICY_PATH)} {POLICY_PATH}"


def wiring_findings(engines: list[str] | None) -> list[Finding]:
    findings = []
    for engine in filter(engines.__contains__ if engines else is_installed, ENGINES):
        faults = list(wiring_faults(engine))
        findings += [Finding("error", engine, fault, f"devhook install {engine}") for fault in faults]
        findings += [] if faults else [Finding("ok", engine, "it calls the hook")]
        if engine != "crio" and is_policy_closed():
            # A site may run podman only as root.
            level = "error" if engine == "enroot" else "warning"
            findings.append(Finding(level, engine, f"users cannot read {POLICY_PATH}", OPEN_POLICY))
    remedy = "install one, or use devhook-runtime or CDI"
    return findings or [
        Finding("warning", "engines", "none of podman, CRI-O and enroot is installed", remedy)
    ]


def wiring_faults(engine: str) -> Iterator[str]:
    try:
        guard = guard_in_use(engine)
    except BadInput as error:
        yield str(error)
        return
    command = command_of(read_attribute(guard))
    for path in (guard, *command[:1]):
        if not (os.path.isfile(path) and os.access(path, os.X_OK)):
            yield f"{path} is {'not executable' if os.path.exists(path) else 'missing'}"
            return
    if not command:
        yield f"{guard} does not run devhook"
    elif failure := why_it_cannot_run(command, engine):
        yield failure
    if engine == "enroot" and is_active_hook(stock := f"{enroot_hooks()}/{STOCK_HOOK}"):
        yield f"the stock hook {stock} is active"
    if oci := OCI_ENGINES.get(engine):
        read = oci.hook_directories()
        for directory in oci.hook_directories(with_drop_in=False):
            if directory not in read:
                yield f"{oci.drop_in} is out of date, and turns off the hooks in {directory}"


def guard_in_use(engine: str) -> str:
    if engine == "enroot":
        return f"{enroot_hooks()}/{ENROOT_HOOK}"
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
    return (
        is_host_root() and os.path.exists(POLICY_PATH) and not _succeeds(["/bin/cat", POLICY_PATH], True)[0]
    )


def why_it_cannot_run(command: list[str], engine: str) -> str:
    """Try it as the engine will: with no environment, and under enroot as some user."""
    as_user = engine == "enroot" and is_host_root()
    worked, said = _succeeds([*command, "--version"], as_user)
    return "" if worked else f"{'users' if as_user else 'it'} cannot run {shlex.join(command)}: {said}"


def _succeeds(argv: list[str], as_user: bool) -> tuple[bool, str]:
    identity: dict[str, Any] = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if as_user else {}
    try:
        done = subprocess.run(argv, env={}, cwd="/", capture_output=True, timeout=20, **identity)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return done.returncode == 0, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
