"""The host and the policy that a command's options choose."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable

from devhook.errors import BadInput, printable, shorten
from devhook.formats.documents import conform, parse_json
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux.files import document_bytes, document_name
from devhook.policy import Policy, load_policy, usable_policy
from devhook.samples import SAMPLES
from devhook.snapshot import SnapshotHost
from devhook.snapshot.schema import snapshot_schema

_PATH_MAX = 4096


def open_host(options: Namespace) -> Host:
    if options.host is None:
        return Host()
    if options.host in SAMPLES and not os.path.isfile(options.host):
        return SnapshotHost(SAMPLES[options.host]().snapshot())
    if options.host != "-" and not os.path.lexists(options.host):
        raise BadInput(f"{options.host}: no such file, nor one of the samples: {', '.join(SAMPLES)}")
    try:
        return _open_snapshot(options.host)
    except MemoryError:
        pass  # Leaving this block frees what was read, which makes room for the message.
    raise BadInput(f"{options.host}: too large for the memory that is available")


def _open_snapshot(file: str) -> SnapshotHost:
    conform(
        snapshot := parse_json(document_bytes(file), document_name(file)),
        snapshot_schema(),
        document_name(file),
    )
    if re.search(r"\d{100}", json.dumps(snapshot, ensure_ascii=False)):
        raise BadInput(f"{file}: holds a number that is too long")
    links = snapshot["links"]
    paths = (
        *snapshot.get("directories", ()),
        *snapshot["files"],
        *snapshot["nodes"],
        *links,
        *links.values(),
    )
    for path in paths:
        if len(path) > _PATH_MAX:
            raise BadInput(f"{file}: {shorten(path, 40)}: longer than the {_PATH_MAX} bytes of any real path")
    return SnapshotHost(snapshot)


def open_policy(options: Namespace, host: Host, machines: Callable[[], Policy] = load_policy) -> Policy:
    if options.policy is not None:
        return load_policy(options.policy)
    if isinstance(host, SnapshotHost) and "policy" in host.snapshot:
        return Policy(host.snapshot["policy"], f"the policy in {options.host}")
    return machines()


def open_inventory(
    options: Namespace, machines: Callable[[], Policy] = load_policy
) -> tuple[Inventory, Policy]:
    host = open_host(options)
    return Inventory(host), open_policy(options, host, machines)


def open_leniently(options: Namespace) -> tuple[Inventory, Policy]:
    """For commands that matter most when something is broken. A bad policy is reported, and stops nothing."""
    host = open_host(options)
    try:
        policy = open_policy(options, host, usable_policy)
    except BadInput as error:
        policy = Policy({})
        policy.error = error
    if policy.error:
        print(
            printable(f"devhook: warning: going on without some of the policy: {policy.error}"),
            file=sys.stderr,
        )
    return Inventory(host), policy
