"""Before a refusal for a missing node: make it if it is made on demand, or wait in case it is appearing."""

import os
import time
from contextlib import suppress

from devhook.linux.child import run_program
from devhook.model.device import Node

PATIENCE = 0.5
_MAKER_TIME_LIMIT = 20


def await_nodes(nodes: list[Node]) -> None:
    for command in dict.fromkeys(node.made_by for node in nodes if node.made_by):
        with suppress(OSError):  # The refusal gives the same command to a person who can see why it fails.
            run_program(list(command), _MAKER_TIME_LIMIT)
    if awaited := [node.path for node in nodes if node.listed and not node.made_by]:
        from devhook.linux.events import Watcher

        with suppress(OSError):  # With nothing to wait on, the refusal only comes sooner.
            events, deadline = Watcher(map(os.path.dirname, awaited)), time.monotonic() + PATIENCE
            while not all(map(os.path.exists, awaited)) and (left := deadline - time.monotonic()) > 0:
                events.wait(left)
