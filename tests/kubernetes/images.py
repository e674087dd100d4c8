"""Images, built on the node with no registry."""

import shutil
import sysconfig

from tests.support.probed import stand_in
from tests.support.tools import REPO, need
from tests.support.verbs import LIBIBVERBS, LIBRARIES, add_verbs

JOB, GPU_JOB, AGENT = "localhost/job:1", "localhost/gpu-job:1", "localhost/devhook"
PROBED_JOB = "localhost/probed-job:1"
PODMAN = "podman --storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=none"
# What the agent's real base has, as far as the agent needs it.
SYSTEM_LIBRARIES = (
    "libc.so.6",
    "libdl.so.2",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
)
CONTAINERFILES = {
    JOB: 'FROM scratch\nCOPY . /\nENV PATH=/bin\nCMD ["sleep", "9999"]\n',
    GPU_JOB: f"FROM {JOB}\nENV NVIDIA_VISIBLE_DEVICES=all\n",
    PROBED_JOB: f"FROM {JOB}\nCOPY stand-in {LIBIBVERBS}\n",
}
# Stands in for the next release, whose build differs.
NEXT_RELEASE = f"FROM {AGENT}:1\nCOPY bin/true /usr/lib/devhook/news\n"


def build_images(node):
    """Returns an archive of them all. The agent's is built by the shipped Containerfile."""
    need("podman")
    rootfs = node.image()
    add_verbs(node, rootfs)
    node.write(f"{rootfs}/stand-in", stand_in())
    for name in SYSTEM_LIBRARIES:
        shutil.copy(f"/lib/{sysconfig.get_config_var('MULTIARCH')}/{name}", node.path(f"{rootfs}{LIBRARIES}"))

    def build(tag, containerfile, context, *options):
        node.tool(*PODMAN.split(), "build", "--pull=never", "-t", tag, "-f", containerfile, *options, context)

    for tag, text in CONTAINERFILES.items():
        build(tag, node.write("/tmp/Containerfile", text), rootfs)
    assert (REPO / "dist/agent/devhook").exists(), "run `make agent-bundle` first"
    shipped = f"{node.repo}/packaging/container/Containerfile"
    build(f"{AGENT}:1", shipped, f"{node.repo}/dist/agent", f"--build-arg=BASE={JOB}")
    build(f"{AGENT}:2", node.write("/tmp/Containerfile", NEXT_RELEASE), rootfs)
    archive = f"{node.scratch}/images.tar"
    node.tool(*PODMAN.split(), "save", "-m", "-o", archive, *CONTAINERFILES, f"{AGENT}:1", f"{AGENT}:2")
    return archive
