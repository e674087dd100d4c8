"""The test at a start, with Debian's libibverbs on Soft-RoCE, against the real ibv_rc_pingpong."""

import json
import random
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from devhook.install.apptainer import launcher_script
from tests.support.machine import USER
from tests.support.probed import about_the_test
from tests.support.tools import REPO, need_tool
from tests.support.verbs import LIBIBVERBS, LIBRARIES, add_verbs, plugin

from ..lab.tools import run
from .containers import container
from .programs import pingpong_script

CASES, GROUPS = 100, 10


@pytest.fixture(scope="module")
def build():
    """The packaged build, off the slow share."""
    assert (REPO / "dist/devhook/devhook").exists(), "run `make bundle` first"
    top = Path("/scratch/build")
    shutil.copytree(REPO / "dist/devhook", top, symlinks=True)
    yield top
    shutil.rmtree(top)


def job(machine, build, rxe, runtime="runc"):
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=rxe.name, DEVHOOK_TEST="1")
    bundle.through_wrapper().runtime[0] = f"{build}/devhook-runtime"
    add_verbs(machine, bundle.rootfs, ["rxe"], ["ibv_rc_pingpong"])
    return bundle


def rootless(bundle):
    """As podman starts a runtime: in a user namespace that it has made first."""
    for directory in Path(bundle.directory).parents[:-2]:
        directory.chmod(0o755)
    run("chown", "-hR", f"{USER}:{USER}", bundle.directory)
    bundle.user = USER
    bundle.runtime = ["unshare", "--map-root-user", "--mount", *bundle.runtime[:-1]]
    del bundle.linux["cgroupsPath"], bundle.linux["resources"]
    return bundle.bind("/sys")


def packets(rxe):
    return int(Path(f"/sys/class/infiniband/{rxe.name}/ports/1/hw_counters/rcvd_pkts").read_text())


@pytest.mark.boots("6.1-v2", "6.12-v2")
@pytest.mark.parametrize("as_user", [False, True], ids=["rootful", "rootless"])
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_bytes_move_before_the_job(machine, build, rxes, runtime, as_user):
    rxes[0].uverbs.chmod(0o666), Path("/dev/infiniband/rdma_cm").chmod(0o666)
    bundle = job(machine, build, rxes[0], runtime)
    bundle = rootless(bundle) if as_user else bundle

    done = bundle.run("echo ran")

    assert (about_the_test(done), done.stdout) == ([], "ran\n")
    # The write's 2 KiB in two packets, and its acknowledgement.
    assert (packets(rxes[0]) >= 3, packets(rxes[1])) == (True, 0)

    bundle.process["env"].append("NCCL_IB_GID_INDEX=9")
    done = bundle.run("echo ran")
    assert done.returncode and not done.stdout
    assert "failed its test at the step `address`: port 1 has no GID at index 9" in done.stderr


@pytest.mark.boots("6.12-v2")
def test_the_command_on_the_host(machine, build, rxes):
    def without(rxe):
        run("ip", "link", "set", rxe.netdev, "down")
        done = machine.run(f"{build}/devhook", "test", "--json")
        return done.returncode, [(row["outcome"], row["error"]) for row in json.loads(done.stdout)["devices"]]

    assert without(rxes[1]) == (
        0,
        [("passed", ""), ("untried", "it has no active port, and the job has others")],
    )
    assert without(rxes[0]) == (1, [("failed", "port 1 is down")] * 2)


class Case:
    """Each method changes an image or a spec. Some changes break it, and only ibv_rc_pingpong says which."""

    def __init__(self, bundle, rxe, chance):
        self.bundle, self.rxe, self.chance, self.gid = bundle, rxe, chance, rxe.gid_index
        self.top = bundle.machine.path(bundle.rootfs)

    def _library(self):
        needs = (f"{LIBRARIES}/{name}" for name in ("libnl-3.so.200", "libnl-route-3.so.200"))
        return self.top / self.chance.choice([LIBIBVERBS, plugin("rxe"), *needs]).lstrip("/")

    def _set(self, name, value):
        self.bundle.process["env"].append(f"{name}={value}")

    def lose_a_library(self):
        (file := self._library()).unlink(missing_ok=True)
        return file.name

    def damage_a_library(self):
        content = (file := self._library()).read_bytes()
        file.write_bytes(self.chance.choice([b"", b"text\n" * 99, content[:5000], content + b"more"]))
        return file.name, file.stat().st_size

    def move_a_library(self):
        file, is_found = self._library(), self.chance.random() < 0.7
        (self.top / "opt").mkdir(exist_ok=True)
        file.rename(self.top / "opt" / file.name)
        self._set("LD_LIBRARY_PATH", "/opt" if is_found else "/elsewhere")
        return file.name, is_found

    def close_a_library(self):
        (file := self._library()).chmod(0o600)
        return file.name

    def change_the_providers(self):
        text, named = (
            self.chance.choice(["", "driver mlx5\n", "# rxe\ndriver rxe\n"]),
            self.chance.random() < 0.4,
        )
        (self.top / "etc/libibverbs.d/rxe.driver").write_text(text)
        self._set("RDMAV_DRIVERS", "rxe" * named)
        return text, named

    def set_a_variable(self):
        name = self.chance.choice(
            ["RDMAV_FORK_SAFE", "IBV_SHOW_WARNINGS", "LD_BIND_NOW", "LD_PRELOAD", "SYSFS_PATH"]
        )
        self._set(name, "1")
        return name

    def name_a_gid(self):
        self.gid = self.chance.choice([self.rxe.gid_index, self.rxe.gid_index, 7, 40])
        self._set(self.chance.choice(["NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX"]), self.gid)
        return self.gid

    def limit_memlock(self):
        size = self.chance.choice([0, 0, 1 << 20, 8 << 20])
        self.bundle.process["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "soft": size, "hard": size}]
        if is_bound := self.chance.random() < 0.8:
            for capabilities in self.bundle.process["capabilities"].values():
                capabilities.remove("CAP_IPC_LOCK")
        return size, is_bound

    def run_as_a_user(self):
        (self.top / "tmp").chmod(0o1777)
        self.bundle.run_as(1000)

    def filter_a_call(self):
        # The last is a shared mapping, by which a provider reaches its queues.
        shared = {"args": [{"index": 3, "value": 1, "op": "SCMP_CMP_EQ"}], "names": ["mmap"]}
        rule = self.chance.choice([*({"names": [name]} for name in ("ioctl", "madvise", "mlock")), shared])
        action = self.chance.choice(["SCMP_ACT_ERRNO"] * 3 + ["SCMP_ACT_LOG"])
        self.bundle.linux["seccomp"] = {
            "defaultAction": "SCMP_ACT_ALLOW",
            "syscalls": [rule | {"action": action}],
        }
        return rule["names"], action

    def hide_part_of_sysfs(self):
        path = self.chance.choice(
            ["/sys/class/infiniband_verbs", "/sys/class/net", "/sys/dev/char", "/sys/class"]
        )
        self.bundle.linux["maskedPaths"] = [path]
        return path

    def hide_the_node(self):
        self.bundle.linux["maskedPaths"] = [
            path := self.chance.choice([str(self.rxe.uverbs), "/dev/infiniband/rdma_cm"])
        ]
        return path


CHANGES = [change for name, change in vars(Case).items() if callable(change) and name[0] != "_"]


@pytest.mark.boots("6.12-v2")
@pytest.mark.parametrize("group", range(GROUPS))
def test_its_verdict_is_that_of_pingpong(machine, build, rxes, group):
    # So that the same container goes on to run the judge.
    machine.set_policy("enforce = false")
    rxes[0].uverbs.chmod(0o666)
    seen = []
    for seed in range(group, CASES, GROUPS):
        chance = random.Random(seed)
        case = Case(job(machine, build, rxes[0], chance.choice(["runc", "crun"])), rxes[0], chance)
        changes = []
        for change in chance.sample(CHANGES, chance.choice([1, 1, 2, 3])):
            with suppress(FileNotFoundError):  # An earlier change has taken the file.
                changes.append((change.__name__, change(case)))

        done = case.bundle.run(pingpong_script(case.gid))

        assert "== pingpong" in done.stdout and "[not-tested]" not in done.stderr, (seed, changes, done)
        works = "== pingpong 0" in done.stdout and "3 iters" in done.stdout
        step = "".join(re.findall(r"failed its test at the step `(\w+)`", done.stderr))
        print(seed, "works" if works else "broken", step or "passed", changes)
        seen.append((works, not step, seed, changes, done.stdout, done.stderr))
        shutil.rmtree(case.bundle.directory)
    assert [each for each in seen if each[0] != each[1]] == []


@pytest.mark.boots("6.12-v2")
@pytest.mark.parametrize("user", [None, USER], ids=["root", "user"])
def test_apptainer_job_lists_and_uses_only_its_adapter(machine, build, rxes, user):
    """As root, Apptainer mounts a sysfs of its own, which no simulated host can stand in for."""
    for node in (*(rxe.uverbs for rxe in rxes), Path("/dev/infiniband/rdma_cm")):
        node.chmod(0o666)
    for directory in Path(image := machine.image()).parents[:-2]:
        directory.chmod(0o755)
    add_verbs(machine, image, ["rxe"], ["ibv_devices"])
    script = launcher_script(str(need_tool("apptainer/bin/apptainer")), [f"{build}/devhook"])
    launcher = machine.write(f"{machine.scratch}/apptainer", script, 0o755)
    machine.write("/etc/passwd", f"{Path('/etc/passwd').read_text()}tester:x:{USER}:{USER}::/:/bin/sh\n")
    env, before = {"RDMA_VISIBLE_DEVICES": rxes[1].name, "DEVHOOK_TEST": "1"}, packets(rxes[1])

    argv = [launcher, "exec", "--no-home", image, "sh", "-c", "ibv_devices; ls /sys/class/infiniband"]
    done = machine.run(*argv, user=user, env=env)

    assert about_the_test(done) == [] and packets(rxes[1]) > before
    assert re.findall(r"rxe\d", done.stdout) == [rxes[1].name] * 2
