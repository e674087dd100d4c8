"""A node's Slurm against what docs/slurm.md asks of a site. Each remedy names the line to add."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from devhook.checks.shared import LOW_MEMLOCK
from devhook.errors import BadInput, explain
from devhook.families import FAMILIES
from devhook.host import Host
from devhook.linux import process
from devhook.linux.child import find_program
from devhook.linux.files import list_directory, read_attribute, read_bytes
from devhook.model.grant import NETWORK_ROLES
from devhook.slurm import MEMLOCK_LINE, SLURMD_MEMLOCK_LINE, gres
from devhook.slurm.allocation import GPUS, NICS
from devhook.slurm.config import Line, locate, read_lines
from devhook.slurm.control import node_name

_SCRIPTS = "/usr/libexec/devhook/slurm-"
_ROLES = {"Prolog": "prolog", "HealthCheckProgram": "health"}
# Node Health Check has its commands in this file.
_NHC_CONF = "/etc/nhc/nhc.conf"
_MAX_SCRIPT, _MAX_PARTS = 1 << 16, 64

# What is wrong, and the remedy.
Gap = tuple[str, str]


def is_node() -> bool:
    return bool(find_program("slurmd") or _slurmds())


def _slurmds() -> list[str]:
    def is_one(pid: str) -> bool:
        with suppress(OSError):
            return read_attribute(f"/proc/{pid}/comm") == "slurmd"
        return False

    return list(filter(is_one, filter(str.isdecimal, list_directory("/proc"))))


class Site:
    def __init__(self) -> None:
        self.host, self.env = Host(), {**os.environ, "SLURMD_NODENAME": node_name()}
        self.main = locate(self.host, "slurm.conf", self.env)[0]
        with suppress(OSError):  # An Include can have the cluster's name in it.
            for line in read_lines(self.host, self.main, self.env, is_strict=False) if self.main else ():
                self.env |= {"SLURM_CLUSTER_NAME": line["clustername"]} if "clustername" in line else {}
        self.lines = self._lines_of("slurm.conf")

    def _lines_of(self, name: str) -> list[Line]:
        path = locate(self.host, name, self.env)[1]
        try:
            return list(read_lines(self.host, path, self.env, is_strict=False)) if path else []
        except OSError as error:
            raise BadInput(explain(error)) from None

    def _all(self, key: str, lines: list[Line] | None = None) -> list[str]:
        return [line[key.lower()] for line in (self.lines if lines is None else lines) if key.lower() in line]

    def _listed(self, key: str) -> list[str]:
        return "".join(self._all(key)[-1:]).lower().split(",")

    def _line_with(self, line: str, is_list: bool = True) -> str:
        """A key counts only once, so the line keeps what the site has listed under it."""
        key, _, wanted = line.partition("=")
        if not (present := "".join(self._all(key)[-1:])):
            return f"add {line} to {self.main}"
        kept = (each for each in present.split(",") if is_list and not each.lower().endswith("none"))
        return f"make it {key}={','.join((*kept, wanted))} in {self.main}"

    def callers(self, key: str) -> list[str]:
        """Returns those of the key's programs that run devhook, directly or from a script."""
        programs = (path for pattern in self._all(key) for path in glob.glob(pattern) or [pattern])
        return [path for path in programs if _runs_devhook(path, _ROLES[key])]

    def runtime_lines(self) -> dict[str, str]:
        """Returns the command of each of oci.conf's keys that creates a container."""
        lines = self._lines_of("oci.conf")
        return {key: value for key in ("RunTimeCreate", "RunTimeRun") for value in self._all(key, lines)}

    def uses(self) -> list[str]:
        """Returns the settings that would fail without devhook."""
        scripts = [f"{key}={path}" for key in _ROLES for path in self.callers(key)]
        return scripts + [f"{k}={v}" for k, v in self.runtime_lines().items() if "devhook" in v]

    def gaps(self) -> Iterator[Gap]:
        if not self.main:
            yield "there is no slurm.conf", "set SLURM_CONF to its path"
            return
        yield from self._draining()
        yield from self._jobs()
        yield from self._memlock()
        try:
            yield from self._resources()
        except OSError as error:
            yield f"devhook cannot tell which devices a job has: {explain(error)}", "correct that file"

    def _draining(self) -> Iterator[Gap]:
        lacks = {"Prolog": "no job's devices are checked before it starts"}
        for key, role in _ROLES.items():
            found, line = self.callers(key), f"{key}={_SCRIPTS}{role}"
            if not found:
                own = "".join(self._all(key)[-1:])
                remedy = f"run {_SCRIPTS}{role} from {own}" if own else f"add {line} to {self.main}"
                yield lacks.get(key, "an idle node is not drained for a fault, and none is resumed"), remedy
            for path in (path for path in found if is_node() and not os.access(path, os.X_OK)):
                yield f"its {key} cannot be run: {path}", "install devhook's deb or rpm, or correct the path"
        if self._listed("HealthCheckInterval") in ([""], ["0"]):
            yield "it never runs the health check", self._line_with("HealthCheckInterval=300", is_list=False)
        if "nohold_on_prolog_fail" not in self._listed("SchedulerParameters"):
            remedy = self._line_with("SchedulerParameters=nohold_on_prolog_fail")
            yield "a batch job that meets a faulty node is held, and does not move on", remedy

    def _jobs(self) -> Iterator[Gap]:
        if self._listed("KillOnBadExit")[0] in ("", "0", "no", "false"):
            text = "when one node of a step is refused, the others run until they time out"
            yield text, self._line_with("KillOnBadExit=1", is_list=False)
        has_accounts = "slurmdbd" in self._listed("AccountingStorageType")[0]
        if has_accounts and "job_comment" not in self._listed("AccountingStoreFlags"):
            text = "it forgets why a job was refused soon after the job ends"
            yield text, self._line_with("AccountingStoreFlags=job_comment")
        for key, command in self.runtime_lines().items():
            runtime, _, rest = command.partition(" ")
            if os.path.basename(runtime) in ("runc", "crun"):
                line = f"/usr/bin/devhook-runtime --devhook-runtime={runtime} {rest}"
                yield "`srun --container` goes unchecked", f'make it {key}="{line}" in oci.conf'

    def _memlock(self) -> Iterator[Gap]:
        passed, excepted = map(self._listed, ("PropagateResourceLimits", "PropagateResourceLimitsExcept"))
        is_passed = (
            {"memlock", "all"} & set(passed) if any(passed) else not {"memlock", "all"} & set(excepted)
        )
        if is_passed:
            remedy = f"replace PropagateResourceLimits with {MEMLOCK_LINE} in {self.main}"
            text = "tasks get the memlock limit of the shell that submitted them"
            yield text, remedy if any(passed) else self._line_with(MEMLOCK_LINE)
        limits = [limit for limit in map(process.memlock_limit, _slurmds()) if limit is not None]
        if (lowest := min(limits, default=LOW_MEMLOCK)) < LOW_MEMLOCK:
            remedy = f"add {SLURMD_MEMLOCK_LINE} under [Service] with `systemctl edit slurmd`, and restart it"
            yield f"slurmd's memlock limit is {lowest >> 10} KiB, and so is every task's", remedy

    def _resources(self) -> Iterator[Gap]:
        here = gres.nodes_lines(self.host, self.env)[2]
        adapters = tuple(p for f in FAMILIES if f.role in NETWORK_ROLES for p in f.node_prefixes)
        for name in dict.fromkeys(line["name"].lower() for line in here if "name" in line):
            files = [file for each in gres.read_resource(self.host, name, self.env).files for file in each]
            if name not in (GPUS, NICS):
                if any(file.startswith(adapters) for file in files):
                    text = f"devhook does not know adapters as the resource {name}"
                    yield text, f"write Name={NICS} in gres.conf, and {NICS} in GresTypes= and Gres="
                continue
            if name not in self._listed("GresTypes"):
                yield f"gres.conf has {name}, which Slurm ignores", self._line_with(f"GresTypes={name}")
            elif any(map(os.path.exists, files)) and gres.is_not_offered(
                self.host, self.main, name, self.env
            ):
                text = f"gres.conf has {name}, which no job can ask of this node"
                yield text, f"add {name}:{len(files)} to Gres= in its NodeName= line of {self.main}"
        if {GPUS, NICS}.isdisjoint(self._listed("GresTypes")):
            return
        text = "a job can open the devices of other jobs"
        if not any(plugin.endswith("cgroup") for plugin in self._listed("TaskPlugin")):
            yield text, self._line_with("TaskPlugin=task/cgroup")
        confines = "".join(self._all("ConstrainDevices", self._lines_of("cgroup.conf"))[-1:])
        if confines.lower() not in ("yes", "true", "1"):
            yield text, f"add ConstrainDevices=yes to {os.path.dirname(self.main)}/cgroup.conf"


def _runs_devhook(program: str, role: str) -> bool:
    def has_call(text: str) -> bool:
        return (
            bool(re.search(rf"(?m)^[^#\n]*(/slurm-|devhook[\"']? +slurm +){role}\b", text))
            and "devhook" in text
        )

    def text_of(path: str) -> str:
        try:
            return os.fsdecode(read_bytes(path, _MAX_SCRIPT)) if os.path.isfile(path) else ""
        except OSError as error:
            if path == program:
                raise BadInput(explain(error)) from None
            return ""  # A script names many a file that it does not run.

    # A site's script may run all that is in a directory, which it names in full or from its own.
    script = text_of(program)
    named = dict.fromkeys(re.findall(r"/[\w./-]+", re.sub(r"#.*", "", script)))
    tops = (top for path in named for top in (path, os.path.dirname(program) + path) if "devhook" not in top)
    parts = (path for top in tops if len(found := glob.glob(f"{top}/*")) <= _MAX_PARTS for path in found)
    others = (*parts, *[_NHC_CONF] * ("nhc" in os.path.basename(program)))
    # Slurm's own files name the script without running it.
    texts = (text_of(path) for path in others if path == _NHC_CONF or not path.endswith(".conf"))
    return any(map(has_call, (program, os.path.realpath(program), script, *texts)))
