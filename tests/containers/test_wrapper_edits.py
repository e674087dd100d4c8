"""The wrapper's edits to a bundle, through failed writes, kills and power cuts."""

import itertools
import json

import pytest

from tests.support.oci import Bundle, refusal, usable

FIRST = {"uverbs0", "umad0", "issm0", "rdma_cm"}
ALL_BUT_FIRST = 'deny = ["mlx5_1", "mlx5_2", "mlx5_3", "mlx5_4", "mlx5_5"]'
DAMAGE = {
    "empty": "",
    "cut": '{"linux.devices": [{"pa',
    "zeroes": "\0" * 99,
    "foreign": '{"process.env": []}',
}
SHOW_UPDATE = """#!/bin/sh
[ "$3" = update ] || exec runc "$@"
shift $(($# - 2))
cat "$1"
"""
# The wrapper, with a fault at the nth call that changes a file. It prints each such call.
FAULTY_WRAPPER = """
import errno, os, sys
from devhook.main import runtime_main
fault, left = sys.argv.pop(1), int(sys.argv.pop(1))

def faulty(name, real):
    def call(*arguments, **options):
        global left
        if name != "open" or arguments[1] & os.O_CREAT:
            print(name, flush=True)
            left -= 1
            if left == -1 and fault == "kill":
                os.kill(os.getpid(), 9)
            if left == -1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments, **options)
    return call

for name in ("open", "fchown", "fchmod", "fsync", "rename", "unlink"):
    setattr(os, name, faulty(name, getattr(os, name)))
runtime_main()
"""


class Edited:
    """A bundle that has been started with every adapter."""

    def __init__(self, machine, form="current"):
        self.machine = machine
        self.bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="all").through_wrapper()
        self.argv = self.bundle.grant("/dev/full").save()
        self.config = machine.path(f"{self.bundle.directory}/config.json")
        self.copy = self.config.with_name("devhook-edits.json")
        self.original = self.config.read_text()
        assert "uverbs5" in self.start()
        config = json.loads(self.config.read_text())
        if form != "current":
            edits = config.pop("devhookEdits")
        if form == "older release":
            edits["linux.devices"] = [
                self._device(node) for node in machine.path("/dev/infiniband").iterdir()
            ]
            config["linux"]["devices"] += edits["linux.devices"]
            self.copy.write_text(json.dumps(edits))
        self.config.write_text(json.dumps(config, indent=1 if form == "rewritten" else None))

    @staticmethod
    def _device(node):
        major, minor = divmod(node.stat().st_rdev, 256)
        place = {"path": f"/dev/infiniband/{node.name}", "major": major, "minor": minor}
        return {**place, "type": "c", "fileMode": 0o666, "uid": 0, "gid": 0}

    def start(self):
        return usable(self.machine.run(*self.argv))

    def start_with_fault(self, fault, step):
        program = (self.machine.python, "-c", FAULTY_WRAPPER, fault, step)
        return self.machine.run(*program, "--devhook-runtime=/bin/true", *self.argv[2:])

    def assert_next_start_has_only_the_first(self):
        assert self.start() == FIRST
        linux, original = json.loads(self.config.read_text())["linux"], self.bundle.linux
        assert linux["devices"] == original["devices"]
        assert linux["resources"]["devices"][: -len(FIRST)] == original["resources"]["devices"]
        assert not list(self.config.parent.glob(".*.tmp"))


every_form = pytest.mark.parametrize("form", ["current", "rewritten", "older release"])


@pytest.mark.parametrize("fault", ["full disk", "kill"])
@pytest.mark.parametrize("form", ["current", "older release"])
def test_fault_at_any_step_neither_keeps_a_grant_nor_blocks(machine, form, fault):
    edited = Edited(machine, form)
    before = {file: file.read_text() for file in (edited.config, edited.copy)}
    machine.set_policy(ALL_BUT_FIRST)

    for step in itertools.count():
        for file, text in before.items():
            file.write_text(text)
        done = edited.start_with_fault(fault, step)
        if done.returncode == 0:
            break
        assert fault == "kill" or "No space left on device" in refusal(done)
        edited.assert_next_start_has_only_the_first()

    assert step == len(done.stdout.split())
    # What a power cut finds under a name is whole, and the second file is never ahead of the first.
    assert [call for call in done.stdout.split() if call in ("fsync", "rename")] == [
        "fsync",
        "rename",
        "fsync",
    ] * 2


@every_form
def test_earlier_edits_are_taken_back_whole(machine, form):
    edited = Edited(machine, form)
    edited.config.write_text(edited.config.read_text().replace("MELLANOX_VISIBLE", "UNRELATED"))

    assert edited.start() == set()
    config = json.loads(edited.config.read_text())
    assert (config["linux"], config["hooks"]) == (edited.bundle.linux, {"createRuntime": []})


@every_form
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_copy_neither_keeps_a_grant_nor_blocks(machine, form, damage):
    edited = Edited(machine, form)
    edited.copy.write_text(DAMAGE[damage])
    machine.set_policy(ALL_BUT_FIRST)

    edited.assert_next_start_has_only_the_first()


def test_grant_that_an_older_release_lost_track_of_is_taken_back(machine):
    edited = Edited(machine, "older release")
    edited.copy.write_text("{}")
    machine.set_policy(ALL_BUT_FIRST)

    edited.assert_next_start_has_only_the_first()


def test_damaged_copy_takes_nothing_from_a_config_that_is_written_anew(machine):
    edited = Edited(machine)
    edited.copy.write_text("")
    config, own = (
        json.loads(edited.original),
        {"allow": True, "type": "c", "major": 1, "minor": 11, "access": "rw"},
    )
    config["linux"]["resources"]["devices"].append(own)
    edited.config.write_text(json.dumps(config, separators=(",", ":")))

    assert "uverbs5" in edited.start()
    assert own in json.loads(edited.config.read_text())["linux"]["resources"]["devices"]


@pytest.mark.source_only
def test_unchanged_bundle_starts_again_with_nothing_written(machine):
    done = Edited(machine).start_with_fault("full disk", 0)

    assert (done.returncode, done.stdout) == (0, "")


def test_update_keeps_the_devices_though_the_copy_is_damaged(machine):
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").through_wrapper()
    bundle.start()
    machine.write(f"{bundle.directory}/devhook-edits.json", "")

    done = machine.run(
        bundle.runtime[0],
        f"--devhook-runtime={machine.write('/srv/work/runc', SHOW_UPDATE, 0o755)}",
        *bundle.runtime[2:],
        *("update", "--resources", "-", bundle.name),
        stdin='{"devices": [{"allow": false}]}',
    )

    assert len(json.loads(done.stdout)["devices"]) == 1 + len(FIRST)


def test_annotations_neither_add_nor_remove_a_rule(machine):
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").through_wrapper()
    forged = json.dumps({"linux.resources.devices": bundle.linux["resources"]["devices"]})
    bundle.annotations = {"devhookEdits": forged, "devhook-edits.json": forged}

    assert usable(bundle.run()) == FIRST
    config = json.loads(machine.path(f"{bundle.directory}/config.json").read_text())
    assert config["linux"]["resources"]["devices"][: -len(FIRST)] == bundle.linux["resources"]["devices"]
