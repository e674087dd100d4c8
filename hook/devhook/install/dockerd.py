"""Docker's daemon: how it is started, what it has loaded, and which runtimes its containers remember."""

import glob
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import BadInput
from devhook.formats.documents import conform, load_json, parse_json
from devhook.formats.schema import COUNT, TEXT, mapping, record, whole
from devhook.install import unit_files
from devhook.linux import process
from devhook.linux.child import callers_environment, find_program, run_program
from devhook.linux.files import MAX_DOCUMENT, list_directory, read_attribute
from devhook.model import Json
from devhook.oci.runtime_argv import option

_CONFIG, _SOCKET, _DATA = "/etc/docker/daemon.json", "/run/docker.sock", "/var/lib/docker"
# Where sysvinit and OpenRC have DOCKER_OPTS.
_INIT_SETTINGS = ("/etc/default/docker", "/etc/conf.d/docker")
_INFO = whole(DefaultRuntime=TEXT, Runtimes=mapping(record({"path": TEXT})))
_SECONDS = 20


class Loaded(NamedTuple):
    default: str
    # By the runtime's name. dockerd does not tell that of a shim, which is "".
    paths: dict[str, str]


class Container(NamedTuple):
    runtime: str
    # 0 if it is stopped.
    pid: int


class Dockerd:
    def __init__(self) -> None:
        self.pid = _running_pid()
        running = read_attribute(f"/proc/{self.pid}/cmdline").split("\0") if self.pid else []
        planned = unit_files.command_of("docker.service") or _init_scripts_command()
        self.config_path = (
            _config_path(running, f"/proc/{self.pid}/cwd") if running else _config_path(planned)
        )
        # The file must suit the daemon that runs, and the one that starts next.
        self._words = (planned if _config_path(planned) == self.config_path else []) + running
        self.program = (
            shutil.which("dockerd")
            or find_program("dockerd")
            or (f"/proc/{self.pid}/exe" if self.pid else "")
        )

    def flag(self, name: str) -> str:
        return option(self._words, name)

    def has_switch(self, name: str) -> bool:
        return not {f"--{name}", f"--{name}=true"}.isdisjoint(self._words)

    def major_version(self) -> int:
        """Returns 0 if it is not known."""
        with suppress(OSError):
            said = (
                self.program and run_program([self.program, "--version"], _SECONDS, callers_environment())[1]
            )
            if found := re.search(r"Docker version (\d{1,4})\.", said):
                return int(found[1])
        return 0

    def loaded(self, settings: Json) -> Loaded | None:
        """Returns None if it does not answer. One that is stopped is not asked, since that would start it."""
        pairs = (self._words[start : start + 2] for start in range(len(self._words)))
        hosts = [*(option(pair, "H", "host") for pair in pairs), *(settings.get("hosts") or ())]
        paths = [host.removeprefix("unix://") for host in hosts if host.startswith("unix:///")]
        with suppress(OSError, BadInput):
            if self.pid:
                conform(info := _ask([_SOCKET, *paths][-1], "/info"), _INFO, "dockerd's answer")
                runtimes = {name: each.get("path", "") for name, each in info["Runtimes"].items()}
                return Loaded(info["DefaultRuntime"], runtimes)
        return None

    def containers(self, settings: Json) -> Iterator[Container]:
        """The daemon need not be running."""
        top = glob.escape(self.flag("data-root") or settings.get("data-root") or _DATA)
        # The second is for userns-remap.
        for directory in (*glob.glob(f"{top}/containers/*"), *glob.glob(f"{top}/*.*/containers/*")):
            with suppress(BadInput):  # It is being made or removed, or dockerd cannot load it either.
                host = load_json(f"{directory}/hostconfig.json", whole(Runtime=TEXT))
                config = load_json(f"{directory}/config.v2.json", whole(State=whole(Pid=COUNT)))
                yield Container(host["Runtime"], config["State"]["Pid"])

    def has_inherited(self, pid: int) -> bool:
        """Says whether this process has lived on from an earlier daemon, as live-restore lets a container."""
        started = process.start_time(pid)
        return bool(started) and (not self.pid or started <= process.start_time(self.pid))

    def is_older_than(self, path: str) -> bool:
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_time(self.pid) / os.sysconf(
            "SC_CLK_TCK"
        )
        return time.time() - age <= os.stat(path).st_mtime


def _running_pid() -> int:
    """Passes over a rootless daemon, a snap's and one in a container, whose files are not this machine's."""
    for pid in filter(str.isdecimal, list_directory("/proc")):
        with suppress(OSError):
            if read_attribute(f"/proc/{pid}/comm") == "dockerd" and all(
                os.path.samefile(f"/proc/{pid}/{path}", f"/proc/self/{path}")
                for path in ("ns/user", "root/usr")
            ):
                return int(pid)
    return 0


def _init_scripts_command() -> list[str]:
    options = (unit_files.variables_in(path).get("DOCKER_OPTS", "") for path in _INIT_SETTINGS)
    return unit_files.words_of(" ".join(options))


def _config_path(command: list[str], directory: str = "/") -> str:
    return os.path.realpath(os.path.join(directory, option(command, "config-file") or _CONFIG))


def _ask(address: str, path: str) -> Json:
    import socket

    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_SECONDS)
        connection.connect(address)
        # In this version of HTTP, the body comes in one piece and ends with the connection.
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        with connection.makefile("rb") as answer:
            return parse_json(answer.read(MAX_DOCUMENT).partition(b"\r\n\r\n")[2], address)
