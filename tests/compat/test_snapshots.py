"""The release's snapshots and policy files give the answers that they gave then."""

import pytest

from . import scenes
from .comparison import answer, losses
from .fixtures import RELEASE, copy_to, load

POLICIES = load("answers/policies.json")


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASE.glob("snapshots/*")))
def test_snapshot_gives_the_releases_answers(machine, name):
    host, then = f"--host={copy_to(machine, f'snapshots/{name}')}", load(f"answers/{name}")

    now = {command: answer(machine, *command.split(), host) for command in then}

    assert losses(then, now) == []


@pytest.mark.parametrize("name", POLICIES)
def test_policy_file_is_read_whole(simulate, name):
    machine = scenes.with_driver(simulate(scenes.topology()), scenes.topology())
    machine.set_policy((RELEASE / "policies" / name).read_bytes())
    # As an upgrade does. It saves a file that is in UTF-16 again, and leaves any other alone.
    rewritten = [change["path"] for change in machine.json("install", check=True)["changes"]]
    assert rewritten == ["/etc/devhook/policy.toml"] * name.startswith("utf-16")

    done = machine.devhook("plan", "--json", "MELLANOX_VISIBLE_DEVICES=mlx5_1")

    assert done.returncode == ("deny" in POLICIES[name]), done.stderr
    assert losses(POLICIES[name], machine.json("snapshot", check=True)["policy"]) == []
