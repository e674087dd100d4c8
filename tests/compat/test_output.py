"""The release's JSON fields, metric names and labels, in real output and in the published schemas."""

import json

from prometheus_client.parser import text_string_to_metric_families

from . import scenes
from .comparison import losses
from .fixtures import load

INPUTS = ("state", "config", "policy", "snapshot", "grant")


def test_live_output_and_metrics_keep_all_that_the_release_gave(simulate):
    machine, then = scenes.with_driver(simulate(scenes.mig()), scenes.mig()), load("answers/live.json")

    now = scenes.live_answers(machine)

    assert losses(then, now) == []
    families = text_string_to_metric_families(machine.devhook("metrics", check=True).stdout)
    scraped = [sample._asdict() for family in families for sample in family.samples]
    assert losses(then["metrics"]["output"]["metrics"], scraped) == []


def schema_losses(old, new, is_input, place):
    """An input may accept more, and an output may promise more. Both may gain fields and values."""
    wider, narrower = (new, old) if is_input else (old, new)
    if "type" in wider and not ("type" in narrower and types(narrower) <= types(wider)):
        yield f"{place} has changed its type"
    if changed := set(wider.get("required", ())) - set(narrower.get("required", ())):
        yield f"{place} has changed whether it requires {changed}"
    if "enum" in new and (lost := [value for value in old.get("enum", ()) if value not in new["enum"]]):
        yield f"{place} has lost the values {lost}"
    now = members(new)
    for name, member in members(old).items():
        if name in now:
            yield from schema_losses(member, now[name], is_input, f"{place}.{name}")
        else:
            yield f"{place}.{name} is gone"


def types(schema):
    return {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])


def members(schema):
    unnamed = {f"({key})": schema.get(key) for key in ("items", "additionalProperties")}
    return schema.get("properties", {}) | {
        key: rule for key, rule in unnamed.items() if isinstance(rule, dict)
    }


def test_published_schemas_keep_every_field(machine):
    lost = []
    for name, old in load("schemas.json").items():
        new = json.loads(machine.devhook("schema", name, check=True).stdout)
        lost += schema_losses(old, new, name in INPUTS, name)

    assert lost == []
