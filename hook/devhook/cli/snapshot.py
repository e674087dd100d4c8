"""`snapshot`."""

import json
from argparse import Namespace

from devhook.cli.options import open_leniently
from devhook.errors import DONE
from devhook.snapshot.capture import capture


def run(options: Namespace) -> int:
    inventory, policy = open_leniently(options)
    # One entry on each line, and no indent, which would take json's slow encoder.
    print(json.dumps(capture(inventory.host, policy), separators=(",\n", ": ")))
    return DONE
