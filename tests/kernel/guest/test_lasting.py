"""Grants under the systemd cgroup driver, and on kernels that make patching a filter hard."""

import os
from functools import partial
from pathlib import Path

import pytest

from tests.support.machine import PROGRAM
from tests.support.oci import PROBE, refusal, rows
from tests.support.tools import TOOLS

from ..lab.layout import HCA_FUNCTIONS
from ..lab.tools import run
from .containers import container, names, opened

# From 1.23 crun pins its filter, but no registry has such a crun with BPF. Put one here to test it.
NEW_CRUN = [str(path) for path in TOOLS.glob("crun")]
RUNTIMES = ["runc", "current-runc", "crun", *NEW_CRUN]


@pytest.fixture
def pair(hcas):
    return [hcas.bind(bdf) for bdf in HCA_FUNCTIONS]


def look(run_script, granted, other):
    """What opens, how a neighbour's node is answered, and whether the runtime's own devices still work."""
    number = other.uverbs.stat().st_rdev
    neighbour = f"mknod /dev/other c {os.major(number)} {os.minor(number)} 2>/dev/null"
    done = run_script(f'{PROBE}{neighbour}; echo "other $(try /dev/other) $(try /dev/zero)"')
    assert opened(done) == names(granted) | {"rdma_cm"}
    assert rows(done, "other") == [["denied", "opens"]]


@pytest.mark.parametrize("wrapper", [False, True], ids=["hook", "wrapper"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_grant_survives_a_daemon_reload(machine, pair, runtime, wrapper):
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=pair[0].bdf)
    (bundle.through_wrapper() if wrapper else bundle).start()
    look(bundle.exec, *pair)

    run("systemctl", "daemon-reload")

    look(bundle.exec, *pair)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_grant_survives_the_update_that_podman_sends(machine, pair, runtime):
    """The calls are those that the script in front of podman's runtime makes."""
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=pair[0].bdf)
    program, *options = bundle.runtime
    bundle.runtime[:0] = ["env", "DEVHOOK_NOTES=/run/devhook/notes"]
    bundle.start()
    resources = '{"devices": [{"allow": false, "access": "rwm"}], "pids": {"limit": 77}}'
    update = ["update", f"--resources={machine.write('/run/resources.json', resources)}", bundle.name]

    machine.run(f"{PROGRAM}-runtime", f"--devhook-runtime={program}", *options, *update, check=True)

    look(bundle.exec, *pair)


@pytest.mark.boots("6.1-v2", "6.1-v1")
def test_grant_that_would_not_last_is_refused_unless_policy_allows(machine, pair):
    machine.write("/usr/local/sbin/systemctl", "#!/bin/sh\necho Access denied; exit 1\n", 0o755)
    try:
        bundle = container(machine, RDMA_VISIBLE_DEVICES=pair[0].bdf)
        assert "lost at the next systemctl daemon-reload: systemctl show: Access denied" in refusal(
            bundle.run()
        )

        machine.set_policy("require_lasting = false\n")
        bundle.start()
    finally:
        os.unlink("/usr/local/sbin/systemctl")
    look(bundle.exec, *pair)
    # Which shows that the reload in the test above does take away what is not made to last.
    run("systemctl", "daemon-reload")
    assert opened(bundle.exec()) == set()


@pytest.fixture
def sysctl(request):
    def set_to(name, value):
        path = Path("/proc/sys", name.replace(".", "/"))
        request.addfinalizer(partial(path.write_text, path.read_text()))
        path.write_text(str(value))

    return set_to


@pytest.mark.boots("6.1-v2", "6.12-v2")
@pytest.mark.parametrize("runtime", ["runc", "crun", *NEW_CRUN])
def test_hardened_jit_works_or_refuses_with_the_reason(machine, pair, sysctl, runtime):
    sysctl("net.core.bpf_jit_harden", 2)
    sysctl("kernel.kptr_restrict", 1)
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=pair[0].bdf)
    look(bundle.run, *pair)

    sysctl("kernel.kptr_restrict", 2)

    assert "the kernel withholds it (see net.core.bpf_jit_harden)" in refusal(bundle.run())
    look(bundle.through_wrapper().run, *pair)


OLD_KERNEL = """
import errno
from devhook.linux import bpf
from devhook.main import main

def attach(cgroup, program, flags, replaced=0, real=bpf.attach):
    if flags & bpf.F_REPLACE:
        raise OSError(errno.EINVAL, "a stand-in for a kernel without BPF_F_REPLACE")
    real(cgroup, program, flags)

def detach(cgroup, program, real=bpf.detach):
    real(cgroup, program)
    with open("/run/filters-left", "a") as log:
        print(len(bpf.query(cgroup)[0]), file=log)

bpf.attach, bpf.detach = attach, detach
main()
"""


@pytest.mark.boots("6.1-v2")
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_kernel_without_replace_is_never_left_unfiltered(machine, pair, runtime):
    bundle = container(machine, runtime, RDMA_VISIBLE_DEVICES=pair[0].bdf)
    bundle.hooks["prestart"] = [
        {"path": machine.python, "args": [machine.python, "-c", OLD_KERNEL, "prestart"]}
    ]
    log = machine.path(machine.write("/run/filters-left", ""))

    look(bundle.run, *pair)

    assert min(map(int, log.read_text().split())) >= 1


# A stand-in for NVIDIA's hook, which gives a node and a rule that neither the spec nor systemd knows of.
LEGACY_HOOK = """
import json, os, sys
from devhook.container.device_filter import extend
from devhook.linux.cgroup import Cgroup

pid = json.load(sys.stdin)["pid"]
os.mknod(f"/proc/{pid}/root{os.getcwd()}/rootfs/dev/nvidia0", 0o20666, os.makedev(195, 0))
cgroup = Cgroup(pid)
if cgroup.v2:
    extend(cgroup.directory(), [(195, 0)])
else:
    os.write(os.open(f"{cgroup.directory()}/devices.allow", os.O_WRONLY), b"c 195:0 rw")
"""


@pytest.mark.boots("6.1-v2", "6.1-v1")
def test_telling_systemd_does_not_revoke_what_nvidias_hook_gave(machine, pair, request):
    for name, minor in (("nvidia0", 0), ("nvidia1", 1)):
        os.mknod(f"/dev/{name}", 0o20666, os.makedev(195, minor))
        request.addfinalizer(partial(os.unlink, f"/dev/{name}"))
    bundle = container(machine, RDMA_VISIBLE_DEVICES=pair[0].bdf)
    legacy = machine.write(
        f"{machine.scratch}/nvidia-container-runtime-hook", f"#!{machine.python}{LEGACY_HOOK}", 0o755
    )
    bundle.hooks["prestart"].insert(0, {"path": legacy})

    done = bundle.run(f"mknod /dev/nvidia1 c 195 1{PROBE}")

    assert opened(done) == names(pair[0]) | {"rdma_cm", "nvidia0"}
