"""The wrapper's only work at a `create` by podman, whose hook does the rest: put the test into the spec.

podman writes the spec anew for each start, so there is nothing to take back.
"""

import json
import os
from contextlib import suppress

from devhook.errors import BadInput
from devhook.linux.files import write_atomically
from devhook.oci.bundle import Bundle
from devhook.oci.config import Config, is_our_hook
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.oci.spec_entries import relay_entries
from devhook.policy import usable_policy
from devhook.request import Request


def add_relay(call: RuntimeCall, runtime: str) -> None:
    with suppress(BadInput, OSError):  # The hook then says that the container was not tested.
        bundle = Bundle(os.path.abspath(option(call.rest, "bundle", "b")))
        config, request = bundle.config(), bundle.request
        entries = relay_entries(config, request, usable_policy(), os.path.basename(runtime))
        if entries and any(map(is_our_hook, config.hooks)) and _is_of_concern(request, config):
            hooks = bundle.document["hooks"]
            hooks["startContainer"] = [*(hooks.get("startContainer") or ()), *entries]
            write_atomically(bundle.path, json.dumps(bundle.document))


def _is_of_concern(request: Request, config: Config) -> bool:
    """The usual answer spares the start the flow's imports."""
    if request or request.tests:
        return True
    from devhook.callers.oci_target import target_of
    from devhook.flow import is_of_concern
    from devhook.linux.process import is_host_root

    return is_of_concern(request, target_of(config, is_host_root()))
