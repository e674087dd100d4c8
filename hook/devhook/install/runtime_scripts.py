"""The scripts that stand in front of containerd's and Docker's runtimes, and call the wrapper.

A container calls the program that it was started with until it ends. So a script works without devhook, and
stays for as long as anything may call it.
"""

import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from devhook.install import monitor_unit
from devhook.install.changes import Content, Ledger
from devhook.install.guards import SCRIPTS, in_file_name, script_path, wrapper_command
from devhook.linux.files import exists, read_attribute

_HEAD = "#!/bin/sh\n# Written by `devhook install {engine}`.\nruntime={runtime}\n"
_TO_WRAPPER = """\
case " $* " in *" create "* | *" run "* | *" restore "* | *" update "*)
    [ ! -e {program} ] ||
        exec {wrapper} --devhook-runtime="$(command -v "$runtime" || echo "$runtime")" "$@"
esac
"""
_IF_THERE = "[ ! -e "
_TO_RUNTIME = 'exec "$runtime" "$@"\n'


class RuntimeScripts(NamedTuple):
    engine: str

    def path(self, prefix: str | None, name: str) -> str:
        return script_path(prefix, f"{self.engine}-{in_file_name(name)}")

    def is_one(self, path: str) -> bool:
        directory, name = os.path.split(path)
        return f"{directory}/".endswith(SCRIPTS) and name.startswith(f"{self.engine}-")

    def calling_wrapper(self, runtime: str) -> Content:
        wrapper = wrapper_command()
        return self._script(
            runtime, _TO_WRAPPER.format(program=shlex.quote(wrapper[0]), wrapper=shlex.join(wrapper))
        )

    def passing_on(self, script: str) -> Content:
        """Returns what a script becomes if it has to outlast `uninstall`."""
        return self._script(runtime_of(script), "")

    def listed_in(self, ledger: Ledger) -> list[str]:
        return list(filter(self.is_one, ledger.paths_of(self.engine)))

    def are_in_force(self, ledger: Ledger) -> bool:
        """Says whether any was written to call the wrapper, and not left to pass every call on."""
        return any(_IF_THERE in ledger.files[path]["after"]["text"] for path in self.listed_in(ledger))

    def configurations(self, ledger: Ledger) -> list[str]:
        """Returns the engine's own files that were made to name a script."""
        paths = ledger.paths_of(self.engine)
        return [path for path in paths if not self.is_one(path) and path not in monitor_unit.PATHS]

    def wrapper_called_by(self, program: str) -> str:
        return _word_after(_IF_THERE, read_attribute(program)) if self.is_one(program) else ""

    def faults(self, name: str, program: str) -> Iterator[str]:
        """Yields what keeps the runtime of this name, which is this program, from reaching the wrapper."""
        wrapper = self.wrapper_called_by(program)
        if self.is_one(program) and not exists(program):
            yield f"{program} is missing"
        elif not (wrapper if self.is_one(program) else is_wrapper(program)):
            yield f"its runtime {name} does not go through devhook-runtime"
        else:
            for path in (program, wrapper, runtime_of(program) if wrapper else ""):
                if "/" in path and not os.access(path, os.X_OK):
                    yield f"{path} is {'not executable' if exists(path) else 'missing'}"

    def _script(self, runtime: str, to_wrapper: str) -> Content:
        head = _HEAD.format(engine=self.engine, runtime=shlex.quote(runtime))
        return Content(head + to_wrapper + _TO_RUNTIME, 0o755)


def runtime_of(script: str) -> str:
    """If the script has been deleted, the ledger still has its text."""
    text = read_attribute(script) or Ledger().files.get(script, {}).get("after", {}).get("text", "")
    return _word_after("\nruntime=", text) or "runc"


def is_wrapper(program: str) -> bool:
    """The wrapper takes any program with such a name for itself, and so would not call it."""
    return "devhook" in os.path.basename(program)


def _word_after(start: str, text: str) -> str:
    return next(iter(shlex.split(text.partition(start)[2].partition("\n")[0])), "")
