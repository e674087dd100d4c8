"""The two programs. Hook calls are told apart by hand, because argparse costs more than the hook."""

import gc
import os
import sys

from devhook import __version__

_EXHAUSTED = (OSError, ImportError, MemoryError)


def main() -> None:
    try:
        _dispatch()
    except _EXHAUSTED as error:
        _give_up(error)


def _dispatch() -> None:
    gc.disable()  # A hook ends before it has garbage worth looking for.
    match sys.argv[1:]:
        case ["prestart"]:
            from devhook.callers.oci import prestart

            _leave(prestart())
        case ["prestart", "--cdi", device]:
            from devhook.callers.oci import prestart

            _leave(prestart(cdi=device))
        case ["enroot"]:
            from devhook.callers.enroot import enroot

            _leave(enroot())
        case ["apptainer", launcher, program, *words] if launcher.isdecimal():
            from devhook.callers.apptainer import launch

            _leave(launch(int(launcher), program, words))
        case ["probe"]:
            from devhook.probe.relay import relay

            _leave(relay())
        case ["probe", "work", seconds, *trials]:
            from devhook.probe.worker import work

            _leave(work(seconds, *trials))
        case ["--version"]:
            # `doctor` and `install` run this, to see that an engine could run the hook.
            print(f"devhook {__version__}")
        case ["test", *_] as arguments:
            from devhook.cli.parser import run

            _leave(run(arguments))  # A job is waiting for this one too.
        case ["slurm", *_] as arguments:
            try:
                from devhook.cli.parser import run

                sys.exit(run(arguments))
            except Exception as error:
                # Slurm drains a node whose prolog fails, and a crash of ours is no reason for that.
                _give_up(error, status=0)
        case arguments:
            from devhook.cli.parser import run

            # A command makes many small records and few cycles, but some commands run for months.
            gc.set_threshold(50_000)
            gc.enable()
            sys.exit(run(arguments))


def runtime_main() -> None:
    try:
        from devhook.callers.wrapper import wrap

        sys.exit(wrap(sys.argv[1:]))
    except _EXHAUSTED as error:
        _give_up(error)


def _give_up(error: BaseException, status: int = 1) -> None:
    """Out of descriptors or memory, even the code that reports a refusal cannot be loaded."""
    cause = repr(str(error) or type(error).__name__)[1:-1]
    print(f"devhook: cannot go on: {cause}", file=sys.stderr, flush=True)
    _leave(status)


def _leave(status: int) -> None:
    # The container is waiting, and a hook has nothing for the interpreter to tear down.
    os._exit(status)
