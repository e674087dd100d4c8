"""The hooks, when a person gives them options."""

from argparse import Namespace

from devhook.callers.enroot import enroot
from devhook.callers.oci import prestart, request_of
from devhook.callers.oci_target import image_in, target_of
from devhook.cli.options import open_inventory
from devhook.cli.plan import show_plan
from devhook.container.preview import Preview
from devhook.errors import BadInput
from devhook.flow import run
from devhook.health.condition import Condition
from devhook.host import Host
from devhook.model.caller import Caller
from devhook.oci.bundle import Bundle, load_state
from devhook.oci.caller import bundle_directory
from devhook.oci.config import cdi_devices
from devhook.plan.result import Plan
from devhook.policy import Policy, usable_policy
from devhook.request import Request


def run_prestart(options: Namespace) -> int:
    if not options.dry_run:
        if options.host is not None or options.policy is not None or options.json:
            raise BadInput("--host, --policy and --json go with --dry-run")
        return prestart(options.state, options.cdi, options.debug)
    state = load_state(options.state)
    bundle = Bundle(bundle_directory(state, options.state))
    try:
        config = bundle.config()
    except BadInput:
        if request_of(bundle, options.cdi, []):
            raise
        config = None
    if config is None or config.is_for_vm:
        return show_plan(Plan(Request({}), Policy({}), Caller(), {}, Condition(Host(), {}), ()), options)
    inventory, policy = open_inventory(options, usable_policy)
    request = request_of(bundle, options.cdi, cdi_devices(config))
    target = target_of(config, True, None, state.under_crun, options.cdi)
    return show_plan(
        run(inventory, request, policy, target, Preview(target.spec, image_in(bundle, config))), options
    )


def run_enroot(options: Namespace) -> int:
    return enroot(options.debug)
