"""enroot's stock hook stays off through an unattended upgrade, by the real dpkg, of a stand-in package."""

import json

import pytest

from devhook.install.stock_hooks import NOTE
from tests.support.tools import need

STOCK = "/etc/enroot/hooks.d/99-mellanox.sh"
LEDGER = "/etc/devhook/installed.json"
CONTROL = "Package: enroot\nVersion: {}\nArchitecture: all\nMaintainer: none\nDescription: A stand-in\n"


def text_of(version):
    return f"#!/bin/sh\n# A stand-in for version {version} of the stock hook.\n"


@pytest.fixture
def machine(machine):
    # A simulated machine's /var/lib is empty, so this is a database of its own.
    machine.write("/var/lib/dpkg/status", "")
    # Its /etc is a private copy of the real one, which may answer dpkg's questions in advance.
    machine.run("rm", "-rf", "/etc/dpkg", check=True)
    return machine


def install_enroot(machine, version):
    """With no terminal, as under `apt-get -y`, a question about a configuration file fails the upgrade."""
    top = f"{machine.scratch}/enroot-{version}"
    machine.write(f"{top}/DEBIAN/control", CONTROL.format(version))
    machine.write(f"{top}/DEBIAN/conffiles", f"{STOCK}\n")
    machine.write(top + STOCK, text_of(version), 0o755)
    machine.run(need("dpkg-deb"), "--build", top, check=True)
    return machine.run(need("dpkg"), "--log=/dev/null", "--install", f"{top}.deb")


def turn_off_as_the_first_release_did(machine):
    machine.devhook("install", "enroot", check=True)
    machine.write(STOCK, NOTE)
    ledger = json.loads(machine.path(LEDGER).read_text())
    ledger["files"][STOCK]["after"] = {"text": NOTE, "mode": 0o644, "link": False}
    machine.write(LEDGER, json.dumps(ledger))


def stock(machine):
    return machine.path(STOCK).read_text(), machine.path(STOCK).stat().st_mode & 0o777


@pytest.mark.parametrize("migrated", [False, True])
def test_upgrade_goes_through_and_uninstall_turns_the_new_hook_on(machine, migrated):
    install_enroot(machine, 1)
    if migrated:
        turn_off_as_the_first_release_did(machine)
    machine.devhook("install", "enroot", check=True)

    assert install_enroot(machine, 2).returncode == 0
    assert stock(machine) == (text_of(2), 0o644)
    assert machine.devhook("doctor", "--quiet", "--engine=enroot").returncode == 0
    assert machine.devhook("install", "enroot").stdout == "nothing to change\n"

    machine.devhook("uninstall", "enroot", check=True)
    assert stock(machine) == (text_of(2), 0o755)


def test_first_releases_note_stops_an_upgrade_and_can_be_undone(machine):
    install_enroot(machine, 1)
    turn_off_as_the_first_release_did(machine)

    assert "conffile prompt" in install_enroot(machine, 2).stderr
    machine.devhook("uninstall", "enroot", check=True)
    assert stock(machine) == (text_of(1), 0o755)
