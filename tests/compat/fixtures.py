"""The files that release f2fdf93 wrote, which are in release/, and ways to put them on a machine."""

import json
import os
from pathlib import Path

RELEASE = Path(__file__).with_name("release")


def load(name):
    return json.loads((RELEASE / name).read_text())


def copy_to(machine, name):
    """Returns its path there."""
    return machine.write(f"/tmp/{name}", (RELEASE / name).read_bytes())


def restore(machine, files):
    """`files` gives each path's text, mode and owner. A directory has no text."""
    for path, saved in sorted(files.items()):
        if saved["text"] is None:
            machine.path(path).mkdir(parents=True, exist_ok=True)
            machine.path(path).chmod(saved["mode"])
        else:
            machine.write(path, saved["text"], saved["mode"])
        os.chown(machine.path(path), saved["uid"], saved["uid"])
