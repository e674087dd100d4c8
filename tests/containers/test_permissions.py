"""No file that devhook writes is more open than the one it stands for, or changes hands."""

import json
import os
import struct

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import USER
from tests.support.oci import Bundle, usable

from .test_containerd import CONFIG, CRI, Containerd

LEDGER = "/etc/devhook/installed.json"
PASSWORD = "correct-horse"
WITH_PASSWORD = f'version = 2\n[{CRI}.registry.configs."registry.example".auth]\npassword = "{PASSWORD}"\n'


def acl(reader):
    """As setfacl writes it: the owner, one user, the group, the mask and others."""
    entries = [(1, 6, -1), (2, 4, reader), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def restrict(path):
    os.chown(path, 7, 50)
    os.setxattr(path, "system.posix_acl_access", acl(77))
    os.setxattr(path, "trusted.label", b"a stand-in for SELinux's")
    return permissions(path)


def permissions(path):
    found = path.stat()
    return found.st_uid, found.st_gid, found.st_mode, {n: os.getxattr(path, n) for n in os.listxattr(path)}


def readable_copies(machine):
    return machine.run("grep", "-rls", PASSWORD, "/etc", "/usr/local/libexec", "/run", user=USER).stdout


def test_containerds_password_reaches_no_one_else_and_its_file_stays_as_it_was(machine):
    containerd = Containerd(machine)
    config = machine.path(machine.write(CONFIG, WITH_PASSWORD))
    assert readable_copies(machine) == f"{CONFIG}\n"
    before = restrict(config)
    # What is made in this directory would be open to the user.
    os.setxattr(config.parent, "system.posix_acl_default", acl(USER))

    containerd.devhook("install", "containerd", check=True)
    assert "devhook" in config.read_text() and (permissions(config), readable_copies(machine)) == (before, "")

    containerd.devhook("uninstall", "containerd", check=True)
    assert (config.read_text(), permissions(config)) == (WITH_PASSWORD, before)


def test_open_ledger_is_found_and_closed_even_if_its_engine_is_gone(machine):
    containerd = Containerd(machine)
    machine.write(CONFIG, WITH_PASSWORD, 0o640)
    containerd.devhook("install", "containerd", check=True)
    machine.path(LEDGER).chmod(0o644)
    assert readable_copies(machine) == f"{LEDGER}\n"
    assert f"anyone can read {LEDGER}" in containerd.devhook("doctor", "--engine=containerd").stdout

    done = machine.devhook("install")

    assert "cannot renew containerd" in done.stdout and done.returncode == 1
    assert readable_copies(machine) == ""


def test_edited_file_that_is_saved_aside_is_private(machine):
    machine.devhook("install", "crio", check=True)
    guard = machine.path("/usr/local/libexec/devhook/oci-hook")
    guard.write_text(f"{guard.read_text()}# {PASSWORD}\n")
    guard.parent.chmod(0o700)

    machine.devhook("uninstall", "crio", check=True)

    assert PASSWORD in machine.path("/etc/devhook/oci-hook.saved").read_text() and not readable_copies(
        machine
    )


def test_wrapper_keeps_the_specs_permissions_and_gives_them_to_its_copy(machine):
    bundle = Bundle(machine, **FIFTH).through_wrapper()
    command, config = bundle.save(), machine.path(f"{bundle.directory}/config.json")
    before = restrict(config)

    assert usable(machine.run(*command)) == FIFTH_NODES

    assert "devhookEdits" in json.loads(config.read_text())
    assert permissions(config) == permissions(config.with_name("devhook-edits.json")) == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["metrics", "--textfile=/run/out/m.prom"], "m.prom"),
        (["cdi", "--output=/run/out"], "devhook.io-rdma.json"),
    ],
)
def test_file_that_is_written_again_keeps_what_the_admin_set(machine, command, name):
    path = machine.path(machine.write(f"/run/out/{name}", "old"))
    before = restrict(path)

    machine.devhook(*command, check=True)

    assert "mlx5_4" in path.read_text() and permissions(path) == before


def test_user_who_cannot_keep_a_files_group_does_not_open_it_to_their_own(machine):
    path = machine.path(machine.write("/tmp/m.prom", "old", 0o640))
    os.chown(path, USER, 50)

    machine.devhook("metrics", "--textfile=/tmp/m.prom", user=USER, check=True)

    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (USER, 0o600)
