"""What the release wired in, edited or gave to CDI goes on working, and can be undone."""

import json

import pytest

from tests.support.cases import FIFTH_NODES, NEIGHBOURS
from tests.support.oci import PROBE, Bundle, rows, usable

from .fixtures import RELEASE, load, restore
from .scenes import ENGINES, STOCK_HOOK, STOCK_TEXT

INSTALLED = load("installed.json")


class EditedBundle(Bundle):
    """As the release's wrapper left it, after it gave the fifth adapter."""

    request = "0000:82:00.0"

    def save(self, script=PROBE):
        argv = super().save(script)
        config = json.loads(
            (RELEASE / "bundle/config.json").read_text().replace("0000:82:00.0", self.request)
        )
        config["process"]["args"] = ["sh", "-c", script]
        self.machine.write(f"{self.directory}/config.json", json.dumps(config))
        self.machine.write(
            f"{self.directory}/devhook-edits.json", (RELEASE / "bundle/devhook-edits.json").read_bytes()
        )
        return argv


def test_installed_hook_still_serves_podman(machine, podman_on):
    restore(machine, INSTALLED)

    assert machine.devhook("doctor", *(f"--engine={engine}" for engine in ENGINES)).returncode == 0
    assert usable(podman_on(machine, wired=False).run("--env=MELLANOX_VISIBLE_DEVICES=4")) == FIFTH_NODES


def test_uninstall_undoes_the_ledger(machine):
    restore(machine, INSTALLED)

    for engine in ENGINES:
        machine.devhook("uninstall", engine, check=True)

    stock = machine.path(STOCK_HOOK)
    assert [path for path in INSTALLED if machine.path(path).exists()] == [STOCK_HOOK]
    assert (stock.read_text(), stock.stat().st_mode & 0o777) == (STOCK_TEXT, 0o755)
    assert not machine.path("/usr/local/libexec/devhook").exists()


def test_wrapper_takes_back_the_old_edits(machine):
    bundle = EditedBundle(machine).through_wrapper()
    bundle.request = "1"

    done = bundle.run(
        PROBE + 'for m in 196 4 68; do mknod /dev/m$m c 231 $m; echo "old $(try /dev/m$m)"; done'
    )

    assert (usable(done), rows(done, "old")) == ({"uverbs1", "umad1", "issm1", "rdma_cm"}, [["denied"]] * 3)
    config = json.loads(machine.path(f"{bundle.directory}/config.json").read_text())
    assert sum("prestart" in hook["args"] for hooks in config["hooks"].values() for hook in hooks) == 1


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_update_keeps_the_old_rules(machine, runtime):
    bundle = EditedBundle(machine, runtime)
    bundle.start()  # Without the wrapper, which would make its edits anew.
    resources = {"devices": [{"allow": False, "access": "rwm"}], "cpu": {"shares": 512}}

    bundle.through_wrapper().call("update", "--resources", "-", bundle.name, stdin=json.dumps(resources))

    done = bundle.exec(NEIGHBOURS)
    assert (usable(done), rows(done, "other")) == (FIFTH_NODES, [["denied"]] * 4)


def test_podman_starts_a_container_from_the_old_cdi_spec(machine, podman_on):
    machine.write("/run/cdi/devhook.io-rdma.json", (RELEASE / "devhook.io-rdma.json").read_bytes())
    podman = podman_on(machine, wired=False)

    assert usable(podman.run("--device=devhook.io/rdma=mlx5_4")) == FIFTH_NODES
    assert len(usable(podman.run("--device=devhook.io/rdma=all"))) == 19
