"""The importable names, and the arguments that each takes."""

import importlib
import inspect

SAMPLE_HOSTS = ("six_adapters", "dual_port", "gpu_node", "vgpu", "dgx2", "aws_p4d", "azure_ndv5")
PUBLIC = {
    "devhook.main": ("main", "runtime_main"),
    "devhook.cli.parser": ("build_parser", "run"),
    "devhook.errors": ("Problem", "Refusal", "BadInput"),
    "devhook.request": ("Request",),
    "devhook.policy": ("Policy", "load_policy"),
    "devhook.host": ("Host",),
    "devhook.snapshot": ("SnapshotHost",),
    "devhook.snapshot.capture": ("capture",),
    "devhook.inventory": ("Inventory",),
    "devhook.plan": ("make_plan",),
    "devhook.plan.target": ("Target",),
    "devhook.samples": ("SAMPLES", "VGPU_UUIDS", *SAMPLE_HOSTS),
    "devhook.samples.builder": ("SimulatedHost",),
}


def find(name):
    """`name` is like module:Class.method."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return found


def parameters(name):
    """Each as it would be written in a `def`, less its annotation."""
    declared = inspect.signature(find(name)).parameters.values()
    return [str(parameter.replace(annotation=parameter.empty)) for parameter in declared]
