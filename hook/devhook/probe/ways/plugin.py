"""NCCL's network plugin.

Options: `before`, a line for each library that the job will have loaded by then; and `spare`, if NCCL can do
without the plugin.
"""

from contextlib import suppress

from devhook.probe import Trial
from devhook.probe.ways import Failed, Library, Steps, Untried

_INTERFACES = [f"ncclNetPlugin_v{version}" for version in range(1, 32)]


def load_plugin(trial: Trial) -> Steps:
    yield "load"
    for name in trial.options.get("before", "").splitlines():
        with suppress(Failed):  # If the plugin needs it, the loader says so.
            Library([name])
    try:
        if not any(map(Library(trial.libraries).has, _INTERFACES)):
            raise Failed("it has no ncclNetPlugin of any version")
    except Failed as error:
        if trial.options.get("spare"):
            raise Untried(f"NCCL will do without it: {error}") from None
        raise
