"""`schema`."""

from argparse import Namespace

from devhook.cli.printing import print_json
from devhook.errors import DONE
from devhook.schemas import published_schemas


def run(options: Namespace) -> int:
    print_json(published_schemas()[options.name])
    return DONE
