"""What the driver's libraries want beside themselves: daemons' sockets, firmware and parameters."""

import os
import stat

from .hosts import HOSTS_CUDA, install_driver, node, version
from .jobs import Job, every_route, said

SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
MPS = "/tmp/nvidia-mps"
PARAMS = "/proc/driver/nvidia/params"


def add_socket(machine, path):
    machine.path(path).parent.mkdir(parents=True, exist_ok=True)
    os.mknod(machine.path(path), stat.S_IFSOCK | 0o777)
    return str(machine.path(path).stat().st_ino)


@every_route
def test_daemons_sockets_are_given_and_leave_nothing_behind(machine, route):
    paths = [*SOCKETS, f"{MPS}/control"]
    inodes = [add_socket(machine, path) for path in paths]
    job = Job(machine, route)
    job.path("/run").mkdir()
    job.link("/var/run", "/run")
    inside = [f"/var{path}" if path.startswith("/run") else path for path in paths]

    assert said(job.run(f"stat -Lc '%i %F' {' '.join(inside)}")) == [f"{inode} socket" for inode in inodes]
    said(job.run("; ".join(f"[ ! -e {path} ]" for path in inside), gpus=None))


def test_sockets_reach_a_container_with_its_own_run_and_tmp(machine):
    paths = [*SOCKETS, f"{MPS}/control"]
    inodes = [add_socket(machine, path) for path in paths]
    job = Job(machine)
    job.link("/var/run", "/run")
    job.bundle.mounts += [
        {"destination": path, "type": "tmpfs", "source": "tmpfs"} for path in ("/run", "/tmp")
    ]

    assert said(job.run(f"stat -Lc %i {' '.join(paths)}")) == inodes


@every_route
def test_link_at_the_hosts_mps_directory_is_not_followed(machine, route):
    """Any user can make it, since it is in /tmp."""
    machine.write("/srv/work/private/secret", "the host's")
    add_socket(machine, "/srv/work/private/control")
    machine.path(MPS).symlink_to("/srv/work/private")

    done = Job(machine, route).run(f"[ ! -e {MPS}/secret ]; [ ! -e {MPS}/control ]; driver-program cuda")

    assert said(done) == [HOSTS_CUDA]


@every_route
def test_firmware_is_given(machine, route):
    path = f"/lib/firmware/nvidia/{version()}/gsp_tu10x.bin"
    machine.write(f"/usr{path}", "firmware\n")

    assert said(Job(machine, route).run(f"cat {path}; ! echo >>{path}")) == ["firmware"]


@every_route
def test_params_stop_the_libraries_from_making_nodes(simulate, route):
    host = node()
    text = host.files[PARAMS] = "ResmanDebugLevel: 4294967295\nModifyDeviceFiles: 1\nDeviceFileMode: 438\n"
    machine = simulate(host)
    install_driver(machine)
    job = Job(machine, route)
    if job.bundle:
        # A fresh procfs would be the real one, which has no NVIDIA driver.
        job.bundle.mounts[0] = {"destination": "/proc", "source": "/proc", "options": ["rbind", "rprivate"]}
        job.bundle.linux["namespaces"].remove({"type": "pid"})

    assert job.run(f"cat {PARAMS}").stdout == text.replace("Files: 1", "Files: 0")
    assert machine.path(PARAMS).read_text() == text


def test_missing_imex_channel_suggests_a_command_that_exists(machine):
    done = Job(machine).run("true", NVIDIA_IMEX_CHANNELS="0")

    assert "mknod" in done.stderr and "nvidia-modprobe -i" not in done.stderr
