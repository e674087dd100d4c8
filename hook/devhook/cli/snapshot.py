"""`snapshot`."""

from argparse import Namespace

from devhook.cli.options import open_leniently
from devhook.cli.printing import print_json
from devhook.errors import DONE
from devhook.snapshot.capture import capture


def run(options: Namespace) -> int:
    inventory, policy = open_leniently(options)
    print_json(capture(inventory.host, policy))
    return DONE
