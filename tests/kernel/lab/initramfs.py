"""The guest's initial file system: busybox, our init and the drivers that reach the host's files."""

import lzma
import shutil
from pathlib import Path

from tests.support.tools import REPO

from .kernels import Kernel
from .tools import run

HERE = Path(__file__).parent
DRIVERS = ("virtio_pci", "9pnet_virtio", "9p", "overlay")


def build_initramfs(kernel: Kernel, folder: Path) -> Path:
    tree = folder / "initramfs"
    shutil.copytree(HERE / "units", tree / "units")
    shutil.copyfile(HERE / "init", tree / "init")
    (tree / "init").chmod(0o755)
    shutil.copy(kernel.root / "bin/busybox", tree)
    if kernel.is_arm64:
        (tree / "checkout").write_text(str(REPO))

    (tree / "drivers").mkdir()
    for position, module in enumerate(_in_load_order(kernel)):
        code = module.read_bytes()
        (tree / f"drivers/{position:02}.ko").write_bytes(
            lzma.decompress(code) if module.suffix == ".xz" else code
        )

    archive = folder / "initramfs.cpio"
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    run("cpio", "--create", "--format=newc", "--owner=0:0", "-O", archive, cwd=tree, stdin=names)
    return archive


def _in_load_order(kernel: Kernel) -> list[Path]:
    location = ["--dirname", kernel.folder, "--set-version", kernel.release]
    steps = run("modprobe", *location, "--config=/dev/null", "--show-depends", "--all", *DRIVERS)
    files = [step.removeprefix("insmod").strip() for step in steps.splitlines() if step.startswith("insmod")]
    return [Path(file) for file in dict.fromkeys(files)]
