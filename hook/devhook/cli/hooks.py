"""The hooks, when a person gives them options."""

from argparse import Namespace

from devhook.cli.planning import show_plan
from devhook.documents import load_json
from devhook.entry.enroot import enroot
from devhook.entry.prestart import cdi_request, open_bundle, prestart
from devhook.errors import BadInput
from devhook.plan.target import Target
from devhook.request import Request
from devhook.schemas.oci import STATE


def run_prestart(options: Namespace) -> int:
    if not options.dry_run:
        if options.host is not None or options.policy is not None or options.json:
            raise BadInput("--host, --policy and --json go with --dry-run")
        return prestart(options.state, options.cdi, options.debug)
    bundle = open_bundle(load_json(options.state, STATE), options.state)
    request = cdi_request(options.cdi) if options.cdi else bundle.request
    if request:
        bundle.validate()
    if not request or bundle.is_for_vm():
        return show_plan(Request({}), Target(), options)
    target = bundle.target(rootful=True)
    target.by_cdi = bool(options.cdi)
    return show_plan(request, target, options)


def run_enroot(options: Namespace) -> int:
    return enroot(options.debug)
