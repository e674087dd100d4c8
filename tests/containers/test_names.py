"""`why` and `ps`, by the name that an engine gave a container."""

import json

import pytest

from tests.support.cases import FIFTH
from tests.support.oci import Bundle, refusal, usable
from tests.support.podman import DETACHED, PAIRS

ABSENT = "--env=MELLANOX_VISIBLE_DEVICES=9"


@pytest.mark.parametrize("rootless", [False, True])
@pytest.mark.parametrize(("version", "runtime"), [PAIRS[0], PAIRS[-1]])
def test_podmans_name_is_known_to_its_user_and_to_root(machine, podman_on, version, runtime, rootless):
    podman = podman_on(machine, version, runtime, rootless)
    holder = podman.run(*DETACHED, "--env=MELLANOX_VISIBLE_DEVICES=4", script="sleep 60").stdout.strip()
    refusal(podman.run("--name=train_2.a", ABSENT))
    refusal(podman.run("--name=later", "--env=MELLANOX_VISIBLE_DEVICES=8"))

    for user in {podman.user, None}:
        assert "MELLANOX_VISIBLE_DEVICES=9" in machine.devhook("why", "train_2.a", user=user).stdout
        assert [each["id"] for each in machine.json("why", "job", user=user)["warnings"]] == [holder]
        assert machine.devhook("ps", user=user).stdout.splitlines()[1].split()[:4:3] == [holder[:12], "job"]
    assert machine.devhook("why", "train").returncode == 1


def test_podmans_name_is_known_to_the_wrapper(machine, podman_on):
    podman = podman_on(machine, wired=False)
    podman.runtime = "/usr/lib/devhook/devhook-runtime"

    refusal(podman.run("--name=trainer", ABSENT))

    assert "MELLANOX_VISIBLE_DEVICES=9" in machine.devhook("why", "trainer", check=True).stdout


def as_dockers(machine, saved, start="", **env):
    """A bundle with Docker's kind of id, mount and saved state."""
    bundle = Bundle(machine, **env).through_wrapper()
    bundle.name = (start + bundle.name[-8:] * 8)[:64]
    directory = f"/var/lib/docker/containers/{bundle.name}"
    machine.write(f"{directory}/config.v2.json", saved)
    source = machine.write(f"{directory}/hostname", "")
    bundle.mounts.append(
        {"destination": "/etc/hostname", "type": "bind", "source": source, "options": ["bind"]}
    )
    return bundle


def test_name_comes_before_an_id_that_starts_with_it(machine):
    other = as_dockers(machine, json.dumps({"Name": "/web"}), "db", MELLANOX_VISIBLE_DEVICES="9")
    named = as_dockers(machine, json.dumps({"Name": "/db"}), "a", **FIFTH)
    refusal(other.run())
    assert [each["id"] for each in machine.json("why", "db")["refusals"]] == [other.name]

    assert usable(named.run())

    found = machine.json("why", "db")
    assert (found["refusals"], [each["id"] for each in found["warnings"]]) == ([], [named.name])
    assert [each["id"] for each in machine.json("why", "web")["refusals"]] == [other.name]


def test_container_whose_name_cannot_be_read_is_served(machine):
    for saved in ("", "[]", "{}", '{"Name": 7}'):
        bundle = as_dockers(machine, saved, **FIFTH)

        assert "uverbs4" in usable(bundle.run())
        assert "name" not in machine.json("why", bundle.name)["warnings"][0]["labels"]
