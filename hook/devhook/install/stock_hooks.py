"""enroot's own hooks, which `devhook install` can turn off."""

import os

from devhook.families import FAMILIES
from devhook.linux.files import read_attribute

NOTE = "#!/bin/sh\n# Turned off by `devhook install enroot`. `devhook uninstall enroot` puts it back.\n"


def is_active_hook(path: str) -> bool:
    return os.access(path, os.X_OK) and "devhook install" not in read_attribute(path)


def rivals(directory: str) -> list[str]:
    return [f"{directory}/{name}" for family in FAMILIES for name in family.replaces_hooks]
