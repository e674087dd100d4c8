"""The arm64 builds, seen from the machine that made them. tests/kernel/guest/test_arm64.py runs the deb."""

import json
import re
import subprocess
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest

from devhook import __version__
from devhook.probe import as_it_is
from tests.kernel.lab.tools import run
from tests.support.machine import PROGRAM, Machine
from tests.support.tools import REPO, need, need_tool

from .builds import need_arm64

GRACES_PAGE = 64 << 10
both_bundles = pytest.mark.parametrize("bundle", ["devhook", "agent/devhook"])


def elf_files(top: Path) -> list[Path]:
    return [path for path in top.rglob("*") if path.is_file() and path.read_bytes()[:4] == b"\x7fELF"]


@both_bundles
def test_every_program_and_library_is_for_arm64_with_64_kib_pages(bundle: str) -> None:
    files = elf_files(need_arm64(bundle))

    assert len(files) > 20
    for file in files:
        headers = run(need("readelf"), "--wide", "--file-header", "--segments", file)
        assert re.search(r"Machine: +AArch64", headers), file
        loads = [line.split() for line in headers.splitlines() if line.startswith("  LOAD ")]
        assert loads, file
        next_free_page = 0
        for _, *fields in loads:
            offset, address, _, _, size, alignment = (int(each, 16) for each in (*fields[:5], fields[-1]))
            assert alignment % GRACES_PAGE == (address - offset) % GRACES_PAGE == 0, file
            # A segment that shared a page with the one before would be mapped over its end.
            assert address // GRACES_PAGE >= next_free_page, file
            next_free_page = (address + size - 1) // GRACES_PAGE + 1


@both_bundles
def test_needs_glibc_2_28_at_most(bundle: str) -> None:
    needed = run(REPO / "packaging/pyinstaller/glibc-needed", need_arm64(bundle))

    assert (2, 17) <= tuple(map(int, needed.split("."))) <= (2, 28)


def test_rpm_is_for_aarch64_and_has_that_build() -> None:
    package = need_arm64(f"devhook-{__version__}-1.aarch64.rpm")
    form = "%{ARCH}\n[%{FILEDIGESTS} %{FILENAMES}\n]"

    architecture, *files = run(need("rpm"), "-qp", "--queryformat", form, package).splitlines()

    digest = run("sha256sum", need_arm64("devhook/devhook")).split()[0]
    assert architecture == "aarch64" and f"{digest} {PROGRAM}" in files


@pytest.mark.parametrize("target", ["bundle", "agent-bundle", "deb", "rpm", "image"])
def test_unknown_architecture_is_an_error(target: str) -> None:
    done = subprocess.run(["make", target, "ARCH=armhf"], cwd=REPO, capture_output=True, text=True)

    assert done.returncode and "cannot build for ARCH=armhf: give arm64" in done.stderr


@pytest.mark.parametrize(
    ("machine", "asked", "place"),
    [
        ("x86_64", "", "dist"),
        ("x86_64", "amd64", "dist"),
        ("x86_64", "arm64", "dist/arm64"),
        ("x86_64", "aarch64", "dist/arm64"),
        ("aarch64", "", "dist"),
        ("aarch64", "arm64", "dist"),
        ("aarch64", "aarch64", "dist"),
        ("aarch64", "amd64", ""),
    ],
)
def test_only_a_cross_build_is_kept_apart(machine: str, asked: str, place: str) -> None:
    script = f'uname() {{ echo {machine}; }}; ARCH={asked}; . packaging/target; echo "$dist"'

    done = subprocess.run(["bash", "-c", script], cwd=REPO, capture_output=True, text=True)

    assert (done.stdout.strip(), done.returncode) == (place, 0 if place else 2)


@pytest.fixture
def cluster(tmp_path: Path) -> Iterator[tuple[Path, list[str]]]:
    """A stand-in for an API server that has no objects. Yields its kubeconfig, and the calls that it got."""
    calls: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            calls.append(f"{self.command} {self.path.partition('?')[0]}")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"kind": "Status", "code": 404, "message": "not found"}')

        do_DELETE = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "test", "user": {"token": "none"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        Thread(target=server.serve_forever).start()
        yield tmp_path / "kubeconfig", calls
        server.shutdown()


def test_image_is_for_arm64_and_its_agent_calls_the_cluster(
    simulate: Callable[[], Machine], cluster: tuple[Path, list[str]]
) -> None:
    need_arm64("agent/devhook")
    machine, (kubeconfig, calls) = simulate(), cluster
    podman = [need("podman"), "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    podman += [f"--{option}={machine.scratch}/{option}" for option in ("root", "runroot", "tmpdir")]
    base, image = "localhost/base", f"localhost/devhook:{__version__}-arm64"
    # RHEL 8's glibc stands in for the base.
    sysroot = f"{machine.repo}/{need_tool('python-arm64/*/sysroot').relative_to(REPO)}"
    machine.run(
        "tar", "-cf", archive := f"{machine.scratch}/base.tar", "-C", sysroot, "lib", "lib64", check=True
    )
    machine.run(*podman, "import", "--arch=arm64", archive, base, check=True)

    settings = {"ARCH": "arm64", "BASE": base, "ENGINE": " ".join(podman)}
    machine.run(f"{machine.repo}/packaging/container/build", env=settings, check=True)

    (facts,) = json.loads(machine.run(*podman, "image", "inspect", image, check=True).stdout)
    assert (facts["Architecture"], facts["Config"]["Entrypoint"]) == ("arm64", [PROGRAM])
    top = machine.run(*podman, "image", "mount", image, check=True).stdout.strip()
    # The bootloader is not to start itself again, since only a binfmt_misc handler could run that.
    env = as_it_is(top + PROGRAM) | {"KUBECONFIG": machine.write("/tmp/kubeconfig", kubeconfig.read_text())}
    emulate = [f"{machine.repo}/packaging/cross/emulate", "-L", top, top + PROGRAM]
    machine.run(*emulate, "agent", "--retire", "--daemon-set=kube-system/devhook", env=env, check=True)
    assert calls[0] == "DELETE /apis/apps/v1/namespaces/kube-system/daemonsets/devhook"
