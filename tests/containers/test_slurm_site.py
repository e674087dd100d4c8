"""`doctor --engine slurm`, on files alone. tests/slurm has it beside a real Slurm."""

import re

import pytest

from devhook.samples import gpu_node
from tests.support.machine import USER
from tests.support.slurm_manual import manuals_files
from tests.support.tools import REPO


@pytest.fixture
def node(machine):
    for name, text in manuals_files().items():
        machine.write(f"/etc/slurm/{name}", text)
    for script in (REPO / "packaging/slurm").glob("slurm-*"):
        machine.write(f"/usr/libexec/devhook/{script.name}", script.read_text(), 0o755)
    machine.write("/usr/sbin/slurmd", "#!/bin/sh\n", 0o755)
    machine.write("/usr/bin/enroot", "#!/bin/sh\n", 0o755)
    machine.path("/usr/bin/podman").unlink(missing_ok=True)
    machine.devhook("install", "enroot", check=True)
    # A table of its own, which has no other test's slurmd.
    machine.enter += ("unshare", "--pid", "--fork", "--mount-proc")
    return machine


def gaps(node, *options, level="error"):
    rows = node.json("doctor", *options, env={"SLURMD_NODENAME": "gpu01"})["findings"]
    return [
        f"{row['finding']}; {row['remedy']}"
        for row in rows
        if (row["subject"], row["level"]) == ("slurm", level)
    ]


def edit(node, name, old, new):
    text = node.path(f"/etc/slurm/{name}").read_text()
    assert re.search(old, text), old
    node.write(f"/etc/slurm/{name}", re.sub(old, new, text))


def test_site_that_follows_the_manual_passes(node):
    assert gaps(node, "--engine=slurm", level="ok") == ["it is set up as the manual asks; "]
    assert gaps(node, level="warning") == []


@pytest.mark.parametrize(
    "key",
    "Prolog HealthCheckProgram HealthCheckInterval SchedulerParameters KillOnBadExit TaskPlugin "  # noqa: SIM905
    "PropagateResourceLimitsExcept ConstrainDevices".split(),
)
def test_each_line_that_is_left_out_is_named(node, key):
    name = "cgroup.conf" if key == "ConstrainDevices" else "slurm.conf"
    line = re.search(rf"(?m)^{key}=\S+", manuals_files()[name])[0]
    edit(node, name, rf"(?m)^{key}=", r"#\g<0>")

    (gap,) = gaps(node, "--engine=slurm")

    assert f"add {line} to /etc/slurm/{name}" in gap
    assert gaps(node, level="warning") == [gap] and node.devhook("doctor", "--quiet").returncode == 0


@pytest.mark.parametrize(
    ("name", "old", "new", "remedy"),
    [
        ("slurm.conf", "=nohold_on_prolog_fail", "=bf_continue", "=bf_continue,nohold_on_prolog_fail"),
        ("slurm.conf", "GresTypes=gpu,nic", "GresTypes=gpu", "GresTypes=gpu,nic"),
        ("slurm.conf", ",nic:8", "", "add nic:8 to Gres="),
        ("slurm.conf", "KillOnBadExit=1", "KillOnBadExit=0", "KillOnBadExit=1"),
        ("slurm.conf", "Prolog=.*", "Prolog=/etc/slurm/own", "slurm-prolog from /etc/slurm/own"),
        ("slurm.conf", "LimitsExcept=MEMLOCK", "Limits=ALL", "replace PropagateResourceLimits with"),
        ("slurm.conf", "AccountingStoreFlags.*", "AccountingStorageType=slurmdbd", "=job_comment"),
        ("slurm.conf", r"\Z", "Include absent.conf\n", "absent.conf"),
        ("slurm.conf", "=task/cgroup", "=task/none", "make it TaskPlugin=task/cgroup in"),
        ("gres.conf", "Name=nic", "Name=rdma", "write Name=nic"),
        ("gres.conf", "Name=nic", "Name=nic Flie=x", "the key flie"),
        (
            "oci.conf",
            r"/usr/bin/devhook-runtime ",
            "runc ",
            'RunTimeRun="/usr/bin/devhook-runtime --devhook-runtime=runc --root',
        ),
    ],
)
def test_line_that_differs_is_named(node, name, old, new, remedy):
    edit(node, name, old, new)

    assert [remedy in gap for gap in gaps(node, "--engine=slurm")] == [True]


@pytest.mark.parametrize(
    "files",
    [
        {
            "Prolog=/etc/slurm/p.d/*": (
                "p.d/10-own",
                "#!/bin/sh\n/usr/libexec/devhook/slurm-prolog --expect\n",
            )
        },
        {"prolog = /etc/slurm/own": ("own", "#!/bin/sh\n/opt/venv/bin/devhook slurm prolog\n")},
        {"Include more.conf": ("more.conf", "\ufeffProlog=/usr/libexec/devhook/slurm-prolog\r\n")},
        {"Prolog=/usr/libexec/devhook/slurm-prolog\nProlog=/bin/true": ("unused", "")},
    ],
)
def test_prolog_may_be_called_in_the_sites_own_way(node, files):
    ((line, (path, text)),) = files.items()
    edit(node, "slurm.conf", "Prolog=.*", line)
    node.write(f"/etc/slurm/{path}", text, 0o755)

    assert gaps(node, "--engine=slurm") == []
    assert "Prolog=" in node.devhook("slurm", "uses").stdout


@pytest.mark.parametrize(
    "script",
    ['for f in "$(dirname "$0")"/parts/*; do $f; done', "run-parts /etc/slurm/parts", "ls /etc/slurm"],
)
def test_prolog_may_run_a_directory(node, script):
    edit(node, "slurm.conf", "(?m)^Prolog=.*", "Prolog=/etc/slurm/own")
    node.write("/etc/slurm/own", f"#!/bin/sh\n{script}\n", 0o755)
    node.write("/etc/slurm/parts/10", "#!/bin/sh\nD=/usr/libexec/devhook\n$D/slurm-prolog\n", 0o755)

    assert len(gaps(node, "--engine=slurm")) == script.startswith("ls")


def test_gpus_that_slurm_detects_must_be_confined_too(node):
    node.write("/etc/slurm/gres.conf", "AutoDetect=nvml\n")
    edit(node, "cgroup.conf", "yes", "no")

    assert ["ConstrainDevices=yes" in gap for gap in gaps(node, "--engine=slurm")] == [True]


def test_prolog_that_cannot_be_read_is_not_taken_for_one_without_devhook(node):
    node.path("/usr/libexec/devhook/slurm-prolog").chmod(0o700)

    said = node.devhook("doctor", "--engine=slurm", user=USER).stdout

    assert "slurm-prolog: Permission denied" in said and "no job's devices" not in said


def test_script_that_is_named_and_missing_is_found(node):
    node.path("/usr/libexec/devhook/slurm-prolog").unlink()

    assert ["its Prolog cannot be run" in gap for gap in gaps(node, "--engine=slurm")] == [True]


def test_slurmds_own_memlock_limit_is_read(node):
    node.write("/srv/work/slurmd", "#!/bin/sh\nulimit -Sl 64\n/usr/lib/devhook/devhook doctor\ntrue\n", 0o755)

    said = node.run("/srv/work/slurmd").stdout

    assert "slurmd's memlock limit is 64 KiB" in said and "add LimitMEMLOCK=infinity" in said


def test_machine_without_slurmd_is_asked_only_by_name(node):
    node.path("/usr/sbin/slurmd").unlink()
    edit(node, "slurm.conf", "KillOnBadExit=1", "")

    assert (gaps(node, level="warning"), len(gaps(node, "--engine=slurm"))) == ([], 1)
    assert (node.devhook("slurm", "uses").returncode, node.devhook("slurm", "uses").stdout) == (0, "")


def test_enroots_gpu_hook_without_its_toolkit_fails_doctor(simulate):
    machine = simulate(gpu_node())
    machine.devhook("install", "enroot", check=True)
    machine.write("/etc/enroot/hooks.d/98-nvidia.sh", "#!/bin/sh\n", 0o755)

    done = machine.devhook("doctor", "--engine=enroot")

    assert re.search(r"(?m)^error +enroot: .* nvidia-container-cli is not installed", done.stdout)
    machine.write("/usr/bin/nvidia-container-cli", "#!/bin/sh\n", 0o755)
    assert "nvidia-container-cli" not in machine.devhook("doctor", "--engine=enroot").stdout
