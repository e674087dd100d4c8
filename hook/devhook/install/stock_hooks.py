"""enroot's own hooks, which `devhook install` can turn off."""

import os

from devhook.families import FAMILIES
from devhook.linux.files import read_attribute

# rpm restores a configuration file that was removed, but both rpm and dpkg keep one that was edited.
NOTE = "#!/bin/sh\n# Turned off by `devhook install enroot`. `devhook uninstall enroot` puts it back.\n"


def is_active_hook(path: str) -> bool:
    return os.access(path, os.X_OK) and "devhook install" not in read_attribute(path)


def active_rivals(directory: str) -> list[str]:
    paths = (f"{directory}/{name}" for family in FAMILIES for name in family.replaces_hooks)
    return list(filter(is_active_hook, paths))
