"""The wrapper's only work at a `create` by podman, whose hook does the rest: put the test into the spec.

podman writes the spec anew for each start, so there is nothing to take back.
"""

import json
import os
from contextlib import suppress

from devhook.errors import BadInput
from devhook.linux.files import write_atomically
from devhook.oci.bundle import Bundle
from devhook.oci.config import is_our_hook
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.oci.spec_entries import relay_entries
from devhook.policy import usable_policy


def add_relay(call: RuntimeCall, runtime: str) -> None:
    with suppress(BadInput, OSError):  # The hook then says that the container was not tested.
        bundle = Bundle(os.path.abspath(option(call.rest, "bundle", "b")))
        config, request = bundle.config(), bundle.request
        entries = relay_entries(config, request, usable_policy(), os.path.basename(runtime))
        if entries and any(map(is_our_hook, config.hooks)):
            hooks = bundle.document["hooks"]
            hooks["startContainer"] = [*(hooks.get("startContainer") or ()), *entries]
            write_atomically(bundle.path, json.dumps(bundle.document))
