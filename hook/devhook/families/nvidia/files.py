"""Read which of the driver's files a container gets, and what a capability lacks."""

import json
import re
import stat
from collections.abc import Iterable, Iterator, Mapping

from devhook.errors import cannot_read
from devhook.families.nvidia import NVIDIA
from devhook.families.nvidia.capabilities import (
    ALIASES,
    BRINGS,
    EGL_PLATFORMS,
    LIBRARIES,
    MPS_DIRECTORY,
    NOT_FOR_CONTAINERS,
    OWN_VERSION,
    PROGRAMS,
    SOCKETS,
)
from devhook.families.nvidia.driver import Driver
from devhook.families.nvidia.nodes import PROC
from devhook.families.nvidia.request import Options
from devhook.linux.loader_formats import MACHINE
from devhook.model.checks import DEGRADED, DRIVER_FILES, PARTIAL, REMARK, Finding
from devhook.model.device import FILE, LIBRARY, LIBRARY_32, PROGRAM, REPLACEMENT, SHARED, HostFile
from devhook.model.grant import Edits

# A container that asks for one of these is refused if a library of its cannot be put in.
_STRICT = ("compute", "utility", "video")
_LISTED = {*(stem for stems in LIBRARIES.values() for stem in stems), *NOT_FOR_CONTAINERS}
_PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"


def read_files(driver: Driver, options: Options) -> Edits:
    asked = options.capabilities
    wanted = [name for name in LIBRARIES if name in asked or any(BRINGS.get(each) == name for each in asked)]
    libraries: dict[str, HostFile] = {}
    for capability in wanted:
        effect = PARTIAL if capability in asked and capability in _STRICT else DEGRADED
        libraries = {**dict(_libraries(driver, LIBRARIES[capability], LIBRARY, effect)), **libraries}
    libraries_32: dict[str, HostFile] = {}
    for capability in wanted if "compat32" in asked else ():
        libraries_32.update(_libraries(driver, LIBRARIES[capability], LIBRARY_32, DEGRADED))
    for given, role in ((libraries, LIBRARY), (libraries_32, LIBRARY_32)):
        given.update(_unlisted(driver, role) if given else ())
    names = (name for capability in sorted(asked) for name in PROGRAMS.get(capability, ()))
    programs = {name: HostFile(path, (name,), PROGRAM) for name in names if (path := driver.program(name))}
    files = (
        *sorted(libraries.values(), key=lambda file: not file.names[0].startswith("libcuda.")),
        *libraries_32.values(),
        *programs.values(),
        *_loader_files(driver, libraries),
        *_services(driver, asked),
        *_data(driver, wanted),
    )
    findings = list(_lacking_libraries(driver, options, wanted, libraries))
    if "libnvidia-ml" in libraries and "nvidia-smi" not in programs:
        findings.append(_lack(options, "utility", "nvidia-smi is not installed on the host", "install it"))
    if "compat32" in asked and not libraries_32:
        findings.append(
            _lack(options, "compat32", "the host has none of its 32-bit libraries", "install them")
        )
    return Edits(files=files, findings=tuple(findings))


def _libraries(
    driver: Driver, numbers: Mapping[str, str], role: str, effect: str
) -> Iterator[tuple[str, HostFile]]:
    """`numbers` has what each library's SONAME ends in."""
    for stem, number in numbers.items():
        for suffix in (driver.version, number) if stem.startswith(OWN_VERSION) else (driver.version,):
            if source := driver.library(stem, suffix, role == LIBRARY_32):
                names = (f"{stem}.so.{suffix}", number and f"{stem}.so.{number}", ALIASES.get(stem))
                yield stem, HostFile(source, tuple(dict.fromkeys(filter(None, names))), role, effect)
                break


def _unlisted(driver: Driver, role: str) -> Iterator[tuple[str, HostFile]]:
    """A newer driver's libraries. There is no telling which capability needs one, so each brings them."""
    found = driver.libraries(role == LIBRARY_32)
    numbers = {stem: "".join(ends[-1:]) for stem, ends in found.items() if stem not in _LISTED}
    return _libraries(driver, numbers, role, DEGRADED)


def _lacking_libraries(
    driver: Driver, options: Options, wanted: list[str], libraries: dict[str, HostFile]
) -> Iterator[Finding]:
    for capability in wanted:
        if _main_library(capability) not in libraries:
            yield _lacking_library(driver, options, capability)


def _main_library(capability: str) -> str:
    return next(iter(LIBRARIES[capability]))


def _lacking_library(driver: Driver, options: Options, capability: str) -> Finding:
    others = driver.other_versions(main := _main_library(capability))
    found = f"is version {', '.join(others)}" if others else "is not installed on the host"
    text = f"{main} {found}, and the loaded driver is {driver.version or 'of no known version'}"
    text += "".join(f"; {cannot_read(error)}" for error in driver.errors[:3])
    remedy = "install that driver's libraries, reboot after an upgrade, or set nvidia.driver_root"
    finding = _lack(options, capability, text, remedy)
    # Libraries that are not found at all may be where only another tool looks.
    is_mismatch = bool(others and driver.version) and finding.check.effect == PARTIAL and not driver.errors
    return finding._replace(check=finding.check._replace(drains=is_mismatch))


def read_mismatch(driver: Driver, options: Options) -> Finding | None:
    """Whichever tool brings the host's libcuda, that works only with the module of its own version."""
    if driver.library(_main_library("compute")):
        return None
    finding = _lacking_library(driver, options, "compute")
    return finding if finding.check.drains else None


def _lack(options: Options, capability: str, text: str, remedy: str) -> Finding:
    check = DRIVER_FILES
    if capability == "compute" and capability in options.capabilities:
        check = DRIVER_FILES.meaning(PARTIAL)
    elif "all" in options.written and capability != "utility":
        # A headless host has no graphics libraries, and `all` means all that there is.
        check = DRIVER_FILES.meaning(REMARK)
    return check.finding(NVIDIA.every_device, f"for {capability}, {text}", remedy)


def _loader_files(driver: Driver, libraries: dict[str, HostFile]) -> Iterator[HostFile]:
    """They are written anew, because a host's may name a library by a path that the image does not have."""

    def icd(library: str, *paths: str, **more: str) -> HostFile:
        text = json.dumps({"file_format_version": "1.0.0", "ICD": {"library_path": library, **more}})
        return HostFile("", paths, FILE, DEGRADED, f"{text}\n")

    if "libnvidia-opencl" in libraries:
        yield HostFile("", ("/etc/OpenCL/vendors/nvidia.icd",), FILE, DEGRADED, "libnvidia-opencl.so.1\n")
    if "libEGL_nvidia" in libraries:
        yield icd(
            "libEGL_nvidia.so.0",
            *(f"{top}/glvnd/egl_vendor.d/10_nvidia.json" for top in ("/usr/share", "/etc")),
        )
    for stem in sorted(EGL_PLATFORMS.keys() & libraries.keys()):
        yield icd(f"{stem}.so.1", f"/usr/share/egl/egl_external_platform.d/{EGL_PLATFORMS[stem]}.json")
    if "libGLX_nvidia" in libraries:
        tops, names = ("/etc", "/usr/share"), ("nvidia_icd.json", f"nvidia_icd.{MACHINE}.json")
        paths = [f"{top}/vulkan/icd.d/{name}" for top in tops for name in names]
        hosts = driver.find([*paths, *(f"{top}/nvidia_icd.json" for top in driver.flavours("/usr/lib"))])
        version = re.search(r'"api_version"\s*:\s*"([\d.]+)"', driver.host.read(hosts) if hosts else "")
        yield icd("libGLX_nvidia.so.0", *paths, api_version=version[1] if version else "1.3.0")
        paths = [f"{top}/vulkan/implicit_layer.d/nvidia_layers.json" for top in tops]
        if layers := driver.find(paths):
            yield HostFile(layers, tuple(paths), FILE, DEGRADED)
    if "libnvidia-egl-gbm" in libraries and (allocator := libraries.get("libnvidia-allocator")):
        yield HostFile(allocator.source, ("gbm/nvidia-drm_gbm.so",), LIBRARY, DEGRADED)


def application_profile(minors: Iterable[int]) -> HostFile:
    """EGL and Vulkan find GPUs in sysfs, and would offer those that the container does not have."""
    mask = sum(1 << minor for minor in set(minors) if 0 <= minor < 64)
    # The driver's own dialect of JSON takes a number in hexadecimal.
    profile = f'{{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}'
    text = f'{{"profiles": [{profile}], "rules": [{{"pattern": [], "profile": "_container_"}}]}}\n'
    return HostFile("", (_PROFILE,), FILE, DEGRADED, text)


def _services(driver: Driver, asked: frozenset[str]) -> Iterator[HostFile]:
    """Other users can write where these are, so a link there is never followed."""
    host = driver.host
    for name in SOCKETS if "utility" in asked else ():
        paths = dict.fromkeys(
            f"{root}{top}/{name}" for root in ("", driver.root) for top in ("/run", "/var/run")
        )
        sockets = (path for path in paths if driver.aside(host.stat, path) and not host.readlink(path))
        if source := next(sockets, ""):
            yield HostFile(source, (f"/var/run/{name}",), SHARED, REMARK)
    found = driver.aside(host.stat, MPS_DIRECTORY) if "compute" in asked else None
    if found and stat.S_ISDIR(found[0]) and not host.readlink(MPS_DIRECTORY):
        yield HostFile(MPS_DIRECTORY, (MPS_DIRECTORY,), SHARED, REMARK)


def _data(driver: Driver, wanted: list[str]) -> Iterator[HostFile]:
    firmware = f"firmware/nvidia/{driver.version}"
    if driver.version and (
        source := driver.find((f"{top}/{firmware}" for top in ("/lib", "")), (stat.S_IFDIR,))
    ):
        yield HostFile(source, (f"/lib/{firmware}",), FILE, REMARK)
    if "graphics" in wanted and (source := driver.find(["/usr/share/nvidia/nvoptix.bin"])):
        yield HostFile(source, ("/usr/share/nvidia/nvoptix.bin",), FILE, DEGRADED)
    # Left as it is, the libraries would make nodes for the GPUs that the container does not get.
    params = f"{PROC}/params"
    if "ModifyDeviceFiles: 1" in (text := driver.aside(driver.host.read, params) or ""):
        text = text.replace("ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0")
        yield HostFile(params, (params,), REPLACEMENT, DEGRADED, f"{text}\n")
