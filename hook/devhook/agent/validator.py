"""Whether the runtime's NRI validator bans hooks, which would fail each container that the agent hooks.

NRI tells a plugin neither of a ban nor of a rejection, so the runtime's own program is asked for its
settings. The validator has no key for the variables and limits that the agent also sets.
"""

import os
import re
import subprocess
from typing import Any, NamedTuple

from devhook.agent.log import log
from devhook.errors import BadInput, shorten
from devhook.formats.documents import parse_toml
from devhook.install.containerd_config import CONFIG
from devhook.linux.child import SYSTEM_DIRECTORIES
from devhook.linux.files import read_bytes
from devhook.linux.process import start_time
from devhook.records.agents import note_ban, noted_ban

_PROC = "/proc"
_TIME_LIMIT = 20


class _Runtime(NamedTuple):
    # Prints its settings. {} is the path that the daemon was given with `flag`, or else `default`.
    query: str
    flag: str
    default: str
    table: tuple[str, ...]
    switch: str
    ban: str


_RUNTIMES = {
    "containerd": _Runtime(
        "containerd --config {} config dump",
        "config|c",
        CONFIG,
        ("plugins", "io.containerd.nri.v1.nri", "default_validator"),
        "enable",
        "reject_oci_hook_adjustment",
    ),
    "cri-o": _Runtime(
        "crio status --socket {} config",
        "listen",
        "/var/run/crio/crio.sock",
        ("crio", "nri", "default_validator"),
        "nri_enable_default_validator",
        "nri_validator_reject_oci_hook_adjustment",
    ),
}


def hook_ban(name: str, pid: int) -> str:
    """The key that bans hooks, or "".

    Each process is asked once, since an edit to its files counts only when it restarts. If that takes too
    long for the runtime, it hangs up, and the next connection finds the answer noted.
    """
    if name not in _RUNTIMES:
        return ""
    process = f"{pid} {start_time(pid)}"
    if (key := noted_ban(name, process)) is None:
        try:
            key = _ask(_RUNTIMES[name], f"{_PROC}/{pid}")
        except (OSError, BadInput, subprocess.TimeoutExpired) as error:
            log.warning("cannot tell whether the runtime bans hooks", error=str(error))
            key = process = ""
        note_ban(name, process, key)
    return key


def _ask(runtime: _Runtime, process: str) -> str:
    arguments = os.fsdecode(read_bytes(f"{process}/cmdline"))
    *_, path = runtime.default, *re.findall(f"\0--?(?:{runtime.flag})[=\0]([^\0]*)", arguments)
    done = subprocess.run(
        [word.format(path) for word in runtime.query.split()],
        executable=f"{process}/exe",
        cwd=f"{process}/cwd",
        env={"PATH": ":".join(SYSTEM_DIRECTORIES)},
        capture_output=True,
        errors="replace",
        timeout=_TIME_LIMIT,
    )
    if done.returncode:
        raise BadInput(shorten(done.stderr.strip().rpartition("\n")[2], 300))
    table: Any = parse_toml(done.stdout, "the runtime's settings")
    for part in runtime.table:
        table = table.get(part, {})
    return runtime.ban if table.get(runtime.switch) and table.get(runtime.ban) else ""
