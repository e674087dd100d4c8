"""The two test-only kernel modules, built for one kernel."""

import hashlib
import re
from functools import partial
from pathlib import Path

from .cache import cached
from .kernels import Kernel
from .layout import MDEV_PARENT
from .tools import LabError, run


def build_modules(kernel: Kernel) -> list[Path]:
    sources = {
        "Kbuild": "obj-m := standin_hca.o mtty.o\n",
        "standin_hca.c": Path(__file__).with_name("standin_hca.c").read_text(),
        "mtty.c": _with_pci_parent(kernel.mtty_source.read_text()),
    }
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    folder = cached(f"{kernel.folder.name}-modules-{digest}", partial(_compile, kernel, sources))
    return sorted(folder.glob("*.ko"))


def _with_pci_parent(mtty: str) -> str:
    """The sample hangs its mdevs off a virtual device, where real ones are under a PCI function."""
    function = f'bus_find_device_by_name(&pci_bus_type, NULL, "{MDEV_PARENT}")'
    patched, count = re.subn(r"(mdev_register_parent\([^,]+,)[^,]+", rf"\1 {function}", mtty)
    if count != 1:
        raise LabError(f"expected one call of mdev_register_parent in mtty.c, found {count}")
    return f"#include <linux/pci.h>\n{patched}"


def _compile(kernel: Kernel, sources: dict[str, str], folder: Path) -> None:
    for name, text in sources.items():
        (folder / name).write_text(text)
    # Type information for modules would need pahole and the kernel's debug image.
    settings = [f"M={folder}", f"UNPACKED_AT={kernel.folder}", "CONFIG_DEBUG_INFO_BTF_MODULES="]
    run("make", "-j2", "-C", kernel.headers, *settings, "modules")
