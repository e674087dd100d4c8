"""Grants that outlive `systemctl daemon-reload`, which rebuilds each scope's device filter."""

import contextlib
import os

from devhook.errors import explain
from devhook.linux.child import find_program, run_program
from devhook.model.device import Node

_CRUN_PINS = "/sys/fs/bpf/crun"
_TIME_LIMIT = 20


def make_lasting(unit: str, nodes: list[Node], programs: list[int]) -> str:
    """Returns why that failed, or ""."""
    pin = f"{_CRUN_PINS}/{unit.replace('.', '_')}"
    try:
        if os.path.exists(pin):
            _repin(pin, programs)
        elif os.path.isdir("/run/systemd/system"):
            _tell_systemd(unit, nodes)
    except OSError as error:
        return explain(error)
    return ""


def _repin(pin: str, programs: list[int]) -> None:
    """From 1.23 crun hands systemd a pinned program, and DeviceAllow= would revoke every other device."""
    from devhook.linux import bpf

    if len(programs) != 1:
        raise OSError(0, f"the scope has {len(programs)} device filters, where crun attaches one")
    temporary = f"{pin}_{os.getpid()}"
    bpf.pin(programs[0], temporary)
    try:
        os.rename(temporary, pin)
    except OSError:
        os.unlink(temporary)
        raise


def _tell_systemd(unit: str, nodes: list[Node]) -> None:
    shown = _systemctl("show", "--property=DevicePolicy,DeviceAllow", "--", unit).splitlines()
    listed = any(line.startswith("DeviceAllow=") and line != "DeviceAllow=" for line in shown)
    # systemd does not manage this scope's devices, and a first DeviceAllow= would deny all others.
    if "DevicePolicy=auto" in shown and not listed:
        return
    link_by_number(nodes)
    _systemctl(
        "set-property", "--runtime", "--", unit, *(f"DeviceAllow=/dev/char/{n.numbers} rw" for n in nodes)
    )


def _systemctl(*arguments: str) -> str:
    program = find_program("systemctl")
    status, output = run_program([program, *arguments], _TIME_LIMIT) if program else (1, "not found")
    if status:
        raise OSError(0, output or f"exit status {status}", f"systemctl {arguments[0]}")
    return output


def link_by_number(nodes: list[Node]) -> None:
    """Older runc and systemd drop a rule with no /dev/char link, and udev makes none for GPUs."""
    os.makedirs("/dev/char", 0o755, exist_ok=True)
    for node in nodes:
        with contextlib.suppress(FileExistsError):
            os.symlink(f"..{node.path.removeprefix('/dev')}", f"/dev/char/{node.numbers}")
