"""devhook-runtime: stands in for runc or crun, and passes on every call that it has no part in."""

import os
import sys
from contextlib import suppress
from signal import SIG_DFL, SIGPIPE, SIGXFSZ, signal

from devhook.errors import BAD_INPUT, explain, printable
from devhook.linux.child import callers_environment, find_program
from devhook.linux.files import read_attribute
from devhook.oci import notes
from devhook.oci.runtime_argv import RuntimeCall

# A link, not a policy key: a container that asks for nothing must start even if the policy is broken.
RUNTIME_LINK = "/etc/devhook/runtime"
RUNTIME_FLAG = "--devhook-runtime="
# podman's script puts it second.
_ONLY_TEST_FLAG = "--devhook-only-test"


def wrap(arguments: list[str]) -> int:
    """Returns only if the real runtime is not run."""
    if only_tests := arguments[1:2] == [_ONLY_TEST_FLAG]:
        del arguments[1]
    chosen = [word for word in RuntimeCall(arguments).globals if word.startswith(RUNTIME_FLAG)]
    for word in chosen:
        arguments.remove(word)
    named = chosen[-1].removeprefix(RUNTIME_FLAG) if chosen else default_runtime()
    runtime = named if "/" in named else named and find_program(named)
    if named and not runtime:
        print(f"devhook-runtime: {printable(named)} is not installed", file=sys.stderr)
        return BAD_INPUT
    if not runtime or "devhook" in os.path.basename(runtime):
        print(
            f"devhook-runtime: no runc or crun found; try: ln -s /path/to/runc {RUNTIME_LINK}",
            file=sys.stderr,
        )
        return BAD_INPUT
    call, env = RuntimeCall(arguments), callers_environment()
    if call.command == "create" and read_attribute(f"/proc/{os.getppid()}/comm").startswith("conmon"):
        env[notes.VARIABLE] = notes.directory_for(env)
    if call.command == "start":
        _show_warnings(notes.Note(notes.directory_for(env), call.container))
    if only_tests:
        from devhook.callers.wrapper_relay import add_relay

        add_relay(call, runtime)
    elif call.command in ("create", "run", "restore", "update") and not {"-h", "--help"} & set(call.rest):
        if status := _edit(call, runtime, env):
            return status
        arguments = [*call.globals, call.command, *call.rest]
    _restore_signals()
    try:
        os.execve(runtime, [runtime, *arguments], env)
    except OSError as error:
        print(f"devhook-runtime: {printable(explain(error))}", file=sys.stderr)
        return BAD_INPUT


def _edit(call: RuntimeCall, runtime: str, env: dict[str, str]) -> int:
    if call.command == "update":
        from devhook.callers.wrapper_update import edit_update

        return edit_update(call, runtime, env)
    from devhook.callers.wrapper_edits import edit_for

    return edit_for(call, runtime, env)


def _show_warnings(note: notes.Note) -> None:
    with suppress(OSError):
        if (pid := note.pid) and (text := note.take_warnings()):
            from devhook.container.stderr import tell_at_start

            tell_at_start(pid, text)


def default_runtime() -> str:
    if os.path.lexists(RUNTIME_LINK):
        return os.path.realpath(RUNTIME_LINK)
    return find_program("runc") or find_program("crun")


def _restore_signals() -> None:
    """Python ignores these two, and the container would inherit that."""
    for number in (SIGPIPE, SIGXFSZ):
        signal(number, SIG_DFL)
