"""The specs that `devhook cdi` writes for a machine as it is now, read as an engine reads them."""

import json
import shutil

from tests.support.machine import PROGRAM

from .requests import CDI

DIRECTORY = "/run/cdi"


class Specs:
    def __init__(self, machine):
        shutil.rmtree(machine.path(DIRECTORY), ignore_errors=True)
        self.said = machine.run(PROGRAM, "cdi", f"--output={DIRECTORY}").stderr
        specs = [json.loads(file.read_text()) for file in machine.path(DIRECTORY).glob("*.json")]
        self.edits = {
            f"{spec['kind']}={device['name']}": device["containerEdits"]
            for spec in specs
            for device in spec["devices"]
        }

    def unresolved(self, case):
        """The families of the devices that the case asks for, and no spec has."""
        return tuple(family for name, family in requested(case).items() if name not in self.edits)

    def edits_for(self, case):
        return [self.edits[name] for name in requested(case)]


def requested(case):
    """Each name that follows a `--device`, with its family."""
    by_cdi = (selection for selection in case.selections if selection.source == CDI)
    return {f"devhook.io/{each.family.name}={word}": each.family for each in by_cdi for word in each.words}
