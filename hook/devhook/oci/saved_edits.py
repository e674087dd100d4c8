"""What the wrapper has added to a bundle's config, kept so that the next start can take it back.

The config lists its own edits, so one rename changes both. A file beside it has a copy, for a program that
rewrites the config drops a key that it does not know. Unlike an annotation, no pod can write to either.
"""

import json
import os
from contextlib import suppress
from typing import Any

from devhook.linux.files import read_bytes, write_atomically
from devhook.model import Json
from devhook.oci.bundle import Bundle
from devhook.oci.config import is_our_hook
from devhook.oci.spec_entries import HOOK_TIMEOUT

# The entries added, by the dotted path of their list in the config.
SpecEdits = dict[str, list[Json]]

EDITS_KEY, EDITS_FILE = "devhookEdits", "devhook-edits.json"
DEVICES, RULES, HOOKS = "linux.devices", "linux.resources.devices", "hooks.createRuntime"
START_HOOKS = "hooks.startContainer"

# No engine writes a device's keys in this order.
_OUR_DEVICE_KEYS = ["path", "major", "minor", "type", "fileMode", "uid", "gid"]


def saved_rules(directory: str) -> list[Json]:
    copy = _read_copy(directory)
    return (earlier_edits(Bundle(directory)) if copy is None else copy).get(RULES, [])


def earlier_edits(bundle: Bundle) -> SpecEdits:
    listed: Any = bundle.document.get(EDITS_KEY)
    copy = _read_copy(bundle.directory)
    if not _is_edits(listed):
        listed = {}
        if os.path.exists(os.path.join(bundle.directory, EDITS_FILE)):
            found = _recognised(bundle)
            # Older releases wrote the copy first, so a failure could leave their devices out of it.
            if copy is None or found.get(DEVICES, []) not in ([], copy.get(DEVICES)):
                listed = found
    edits: SpecEdits = {path: list(entries) for path, entries in listed.items()}
    for path, entries in (copy or {}).items():
        known = edits.setdefault(path, [])
        known += [entry for entry in entries if entry not in known]
    return edits


def take_back(bundle: Bundle, edits: SpecEdits) -> None:
    bundle.document.pop(EDITS_KEY, None)
    for path, entries in edits.items():
        present = entries_at(bundle, path)
        present[:] = [entry for entry in present if entry not in entries]


def save(bundle: Bundle, edits: SpecEdits) -> None:
    """Add the edits to the config, which goes first: the old copy is needed until the old edits are gone."""
    for path, entries in edits.items():
        _list_at(bundle.document, path).extend(entries)
    if edits:
        bundle.document[EDITS_KEY] = edits
    config = os.path.realpath(bundle.path)
    if bundle.document != Bundle(*os.path.split(bundle.path)).document:
        write_atomically(bundle.path, json.dumps(bundle.document), durable=True, like=config)
    copy = os.path.join(bundle.directory, EDITS_FILE)
    if _read_copy(bundle.directory) != edits:
        if edits:
            write_atomically(copy, json.dumps(edits), durable=True, like=config)
        else:
            os.unlink(copy)


def _read_copy(directory: str) -> SpecEdits | None:
    """None if it is damaged."""
    try:
        data = read_bytes(os.path.join(directory, EDITS_FILE))
    except FileNotFoundError:
        return {}
    with suppress(ValueError, RecursionError):
        edits: SpecEdits = json.loads(data.decode())
        if _is_edits(edits):
            return edits
    return None


def _recognised(bundle: Bundle) -> SpecEdits:
    """Without a list, the wrapper's entries are known by their form and their place at the end."""
    bundle.config()
    listed = entries_at(bundle, DEVICES)
    devices = [device for device in listed if list(device) == _OUR_DEVICE_KEYS]
    hooks = [
        hook
        for hook in entries_at(bundle, HOOKS)[-1:]
        if is_our_hook((hook["path"], *(hook.get("args") or ())))
        and hook.get("timeout") == HOOK_TIMEOUT
        and hook["path"] in (hook.get("args") or ())
    ]
    if not (devices or hooks or read_bytes(bundle.path) == json.dumps(bundle.document).encode()):
        return {}  # An engine has written it anew.
    theirs = [(device.get("major"), device.get("minor")) for device in listed if device not in devices]
    rules = []
    for rule in reversed(entries_at(bundle, RULES)):
        numbers = rule.get("major"), rule.get("minor")
        form = rule.get("allow"), rule.get("type"), rule.get("access")
        if form != (True, "c", "rw") or {None, -1} & set(numbers) or numbers in theirs:
            break
        rules.append(rule)
    found = {DEVICES: devices, RULES: rules, HOOKS: hooks}
    return {path: entries for path, entries in found.items() if entries}


def _list_at(config: Json, path: str) -> list[Json]:
    *tables, last = path.split(".")
    for key in tables:
        config[key] = config.get(key) or {}
        config = config[key]
    entries: list[Json] = config.get(last) or []
    config[last] = entries
    return entries


def entries_at(bundle: Bundle, path: str) -> list[Json]:
    value: Any = bundle.document
    for key in path.split("."):
        value = (value or {}).get(key)
    return value or []


def _is_edits(value: object) -> bool:
    return isinstance(value, dict) and all(
        path in (DEVICES, RULES, HOOKS, START_HOOKS)
        and isinstance(entries, list)
        and all(isinstance(e, dict) for e in entries)
        for path, entries in value.items()
    )
