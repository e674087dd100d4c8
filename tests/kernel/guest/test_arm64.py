"""The arm64 deb, installed by dpkg on an arm64 kernel whose pages are not 4 KiB."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from devhook import __version__
from devhook.linux.cache_writer import with_libraries
from devhook.linux.loader import CACHE, Loader
from tests.arm64.builds import need_arm64
from tests.support.machine import Machine
from tests.support.oci import refusal, shown, usable
from tests.support.probed import about_the_test
from tests.support.rootfs import Rootfs
from tests.support.verbs import LIBIBVERBS, LIBRARIES, add_verbs

from ..lab import layout
from ..lab.tools import run
from .containers import container, names
from .programs import observe
from .rdma import Rxe
from .test_probe import packets

pytestmark = pytest.mark.boots(layout.ARM64)
both_runtimes = pytest.mark.parametrize("runtime", ["runc", "crun"])


@pytest.fixture(scope="module")
def package() -> None:
    run("dpkg", "--install", need_arm64("devhook_*_arm64.deb"))


@pytest.fixture
def machine(package: None, tmp_path: Path) -> Iterator[Machine]:
    """It has only what the package has put there."""
    guest = Machine(tmp_path)
    yield guest
    guest.close()


def test_package_is_installed_and_runs(machine: Machine) -> None:
    assert (os.uname().machine, os.sysconf("SC_PAGESIZE") > 4096) == ("aarch64", True)
    assert run("dpkg-query", "-Wf", "${Architecture} ${db:Status-Status}", "devhook") == "arm64 installed"
    assert machine.run("devhook", "--version").stdout == f"devhook {__version__}\n"


@both_runtimes
def test_data_moves_through_the_device_that_was_asked_for(
    machine: Machine, rxes: list[Rxe], runtime: str
) -> None:
    rxe = rxes[1]
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=rxe.name)
    add_verbs(machine, bundle.rootfs, ["rxe"], ["ibv_devinfo", "ibv_rc_pingpong", "rping"])
    # rping cancels a thread, for which glibc loads this.
    shutil.copy(f"{LIBRARIES}/libgcc_s.so.1", bundle.rootfs + LIBRARIES)

    done = bundle.run()

    assert (usable(done), shown(done)) == (names(rxe) | {"rdma_cm"}, names(rxe) | {rxe.name})
    assert observe(bundle, rxe).failures(rxe.name) == set()


@both_runtimes
def test_partial_set_is_refused(machine: Machine, rxes: list[Rxe], runtime: str) -> None:
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES="rxe0,rxe1")
    rxes[1].uverbs.unlink()

    said = refusal(bundle.run())

    assert "it would get 1 of the 2 RDMA devices" in said and f"{rxes[1].uverbs} is missing" in said


@both_runtimes
def test_devices_are_tested_before_the_job(machine: Machine, rxes: list[Rxe], runtime: str) -> None:
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES="rxe0", DEVHOOK_TEST="1").through_wrapper()
    add_verbs(machine, bundle.rootfs, ["rxe"])

    done = bundle.run("echo ran")

    assert (about_the_test(done), done.stdout, packets(rxes[0]) >= 3) == ([], "ran\n", True)
    bundle.process["env"].append("NCCL_IB_GID_INDEX=9")
    assert "failed its test at the step `address`" in refusal(bundle.run())


def test_cover_in_sysfs_has_a_page_for_each_link_of_a_large_host(machine: Machine, rxes: list[Rxe]) -> None:
    done = container(machine, RDMA_VISIBLE_DEVICES="rxe0").run("stat -fc '%T %b' /sys/class/infiniband_mad")

    kind, pages = done.stdout.split()
    assert (kind, int(pages) >= 256) == ("tmpfs", True)


def test_loader_and_devhook_read_each_others_caches(tmp_path: Path) -> None:
    rootfs, name = Rootfs(tmp_path), os.path.basename(LIBIBVERBS)
    rootfs.add_verbs("rxe", programs=["ibv_devices"])

    def agree_on(path: str, **env: str) -> None:
        found = Loader(rootfs.image(**env)).find(name)
        assert found and found.path == path
        assert f"=> {path} " in rootfs.run("/bin/ibv_devices", LD_TRACE_LOADED_OBJECTS=1, **env).stdout

    rootfs.move(LIBIBVERBS, f"/own/{name}").ldconfig("/own")
    agree_on(f"/own/{name}")

    rootfs.move(f"/own/{name}", f"/driver/{name}").ldconfig()
    rootfs.write(CACHE, with_libraries(rootfs.path(CACHE).read_bytes(), [(f"/driver/{name}", False)]))
    agree_on(f"/driver/{name}")

    library = Path(LIBIBVERBS).read_bytes()
    rootfs.write(f"/x86/{name}", library[:18] + (62).to_bytes(2, "little") + library[20:])
    agree_on(f"/driver/{name}", LD_LIBRARY_PATH="/x86")
    rootfs.close()
