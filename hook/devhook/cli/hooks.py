"""The hooks, when a person gives them options."""

from argparse import Namespace

from devhook.cli.plan import show_plan
from devhook.entry.enroot import enroot
from devhook.entry.prestart import prestart, request_of
from devhook.errors import BadInput
from devhook.formats.documents import load_json
from devhook.model.target import Target
from devhook.oci.bundle import Bundle
from devhook.oci.caller import bundle_directory
from devhook.oci.config import read_state
from devhook.oci.schemas import STATE
from devhook.oci.target import for_cdi, target_of
from devhook.request import Request


def run_prestart(options: Namespace) -> int:
    if not options.dry_run:
        if options.host is not None or options.policy is not None or options.json:
            raise BadInput("--host, --policy and --json go with --dry-run")
        return prestart(options.state, options.cdi, options.debug)
    state = read_state(load_json(options.state, STATE))
    bundle = Bundle(bundle_directory(state, options.state))
    request = request_of(bundle, options.cdi)
    try:
        config = bundle.config()
    except BadInput:
        if request:
            raise
        config = None
    if config is None or config.is_for_vm:
        return show_plan(Request({}), Target(), options)
    target = target_of(config, rootful=True, under_crun=state.under_crun)
    return show_plan(request, for_cdi(target) if options.cdi else target, options)


def run_enroot(options: Namespace) -> int:
    return enroot(options.debug)
