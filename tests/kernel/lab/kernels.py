"""Debian's kernels, unpacked into the cache without being installed."""

import re
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from tests.support.tools import TOOLS

from .cache import cached
from .tools import LabError, run

METAPACKAGES = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}
# scripts/setup unpacks this one.
ARM64_ROOT = TOOLS / "arm64-guest"

# Raise this when _unpack changes what it leaves in the cache.
FORMAT = 1


class Kernel(NamedTuple):
    release: str
    folder: Path
    # Such a kernel's folder is its guest's root too.
    is_arm64: bool = False

    @property
    def root(self) -> Path:
        return self.folder if self.is_arm64 else Path("/")

    @property
    def image(self) -> Path:
        return self.folder / f"boot/vmlinuz-{self.release}"

    @property
    def modules(self) -> Path:
        return self.folder / "lib/modules"

    @property
    def headers(self) -> Path:
        return self.folder / f"usr/src/linux-headers-{self.release}"

    @property
    def mtty_source(self) -> Path:
        return self.folder / "mtty.c"


def arm64_kernel() -> Kernel:
    (modules,) = (ARM64_ROOT / "lib/modules").iterdir()
    return Kernel(modules.name, ARM64_ROOT, is_arm64=True)


@cache
def fetch_kernel(series: str) -> Kernel:
    metapackage = METAPACKAGES[series]
    found = re.search(rf"linux-image-({re.escape(series)}\.\S+) \(= (\S+)\)", _depends(metapackage))
    if not found:
        raise LabError(f"{metapackage} is not Linux {series}: the lab needs Debian 12's package lists")
    release, version = found.groups()
    return Kernel(release, cached(f"linux-{version}-format{FORMAT}", partial(_unpack, series, release)))


def _depends(package: str) -> str:
    try:
        record = run("apt-cache", "show", "--no-all-versions", package)
    except LabError as error:
        raise LabError(f"{error}\ntry: apt-get update") from None
    return " ".join(re.findall(r"^Depends: (.*)", record, re.MULTILINE))


def _unpack(series: str, release: str, folder: Path) -> None:
    kernel = Kernel(release, folder)
    headers = f"linux-headers-{release}"
    build_tools = re.findall(r"linux-(?:headers|kbuild)-[^\s,]+", _depends(headers))
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        packages = [f"linux-image-{release}", f"linux-source-{series}", headers, *build_tools]
        run("apt-get", "-qq", "download", *packages, cwd=Path(downloads))
        for package in Path(downloads).glob("*.deb"):
            run("dpkg-deb", "--extract", package, folder)

    # The packages differ in whether they assume a merged /usr.
    if not kernel.modules.joinpath(release, "kernel").exists():
        run("rm", "-rf", folder / "lib")
        (folder / "lib").symlink_to("usr/lib")
    run("depmod", "--basedir", folder, release)

    makefile = kernel.headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", "$(UNPACKED_AT)/usr/src/"))

    sources = folder / f"usr/src/linux-source-{series}.tar.xz"
    member = f"linux-source-{series}/samples/vfio-mdev/mtty.c"
    kernel.mtty_source.write_text(run("tar", "--occurrence", "-xOf", sources, member))
    sources.unlink()
