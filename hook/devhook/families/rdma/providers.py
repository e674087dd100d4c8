"""Whether an image's libibverbs would find a provider for an adapter. Without one it lists no device.

Each build of libibverbs has its directories and its providers' suffix compiled in. They are read from the
library itself, so no distribution's layout needs to be known.
"""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from devhook.linux.image import Image, TooMuchWork

# What is known of a provider. A job can work with the first three.
LOADS, LINKED_ONLY, UNKNOWN = "loads", "linked-only", "unknown"
UNLISTED, OTHER_ABI, ABSENT = "unlisted", "other-abi", "absent"
_BEST_FIRST = (LOADS, LINKED_ONLY, UNKNOWN, UNLISTED, OTHER_ABI, ABSENT)

MAX_LIBRARY = 16 << 20
MAX_DRIVER_FILE = 65536
_PLUGIN_FORMAT = b"lib%s-rdmav"

_BY_PCI_DRIVER = {
    "be2net": "ocrdma",
    "bnxt_en": "bnxt_re",
    "cxgb4": "cxgb4",
    "efa": "efa",
    "erdma": "erdma",
    "hfi1": "hfi1verbs",
    "hns3": "hns",
    "i40e": "i40iw",
    "ib_mthca": "mthca",
    "ib_qib": "ipathverbs",
    "ice": "irdma",
    "ionic": "ionic",
    "mana": "mana",
    "mlx4_core": "mlx4",
    "mlx5_core": "mlx5",
    "qede": "qedr",
    "vmw_pvrdma": "vmw_pvrdma",
}
_BY_NODE_DESCRIPTION = {"rxe": "rxe", "Software iWARP stack": "siw"}
# rdma-core 37 replaced this provider, and older images drive the same adapter with the old one.
_SUCCESSORS = {"i40iw": "irdma"}


class Verbs(NamedTuple):
    # The path of the first libibverbs found, or "".
    library: str
    # What is known of each provider that was asked about.
    providers: dict[str, str]
    # By path: what is wrong with a file of the image's, and the errno of one that the host could not read.
    damage: dict[str, str]
    unreadable: dict[str, int]
    gave_up: bool = False


def provider_for(pci_driver: str, device_name: str, node_description: str = "") -> str:
    """The provider that drives a device, or "" if that is not known.

    The description is sysfs's `node_desc`, which outlasts a rename. It comes before the PCI driver because
    some kernels put a software device under its network card.
    """
    software = device_name[:3] if device_name.startswith(("rxe", "siw")) else ""
    return _BY_NODE_DESCRIPTION.get(node_description) or software or _BY_PCI_DRIVER.get(pci_driver, "")


def what_is_lacking(verbs: Verbs, provider: str) -> str:
    """A clause for the user, or "" if a job in this image can reach the provider's devices."""
    state = verbs.providers.get(provider, UNKNOWN)
    if state in (LOADS, LINKED_ONLY) or (state == UNKNOWN and verbs.library):
        return ""
    if verbs.gave_up:
        return "the image takes too much work to inspect"
    for path, number in verbs.unreadable.items():
        return f"the image's {_shown(path)} could not be read ({os.strerror(number)})"
    name = _SUCCESSORS.get(provider, provider)
    if not verbs.library:
        clause = "the image has no usable libibverbs" if verbs.damage else "the image has no libibverbs"
    elif state == UNLISTED:
        clause = f"no .driver file in the image names its {name} provider"
    elif state == OTHER_ABI:
        clause = f"the image's {name} provider was built for another version of libibverbs"
    else:
        clause = f"the image's libibverbs has no {name} provider"
    for path, fault in verbs.damage.items():
        return f"{clause} ({_shown(path)} {fault})"
    return clause


def _shown(path: str) -> str:
    """The image chooses its paths, and they end up on a terminal."""
    text = ascii(path)[1:-1]
    return text if len(text) <= 120 else f"...{text[-117:]}"


def read_verbs(image: Image, providers: Iterable[str]) -> Verbs:
    """Which program the job runs is not known, so a provider counts if any copy of libibverbs has it."""
    states = dict.fromkeys(filter(None, providers), ABSENT)
    first, gave_up = "", False
    try:
        for library in image.libraries("libibverbs.so.1"):
            first = first or library
            build = _Build(image, library)
            for provider, state in states.items():
                if state != LOADS:
                    states[provider] = min(state, build.judge(provider), key=_BEST_FIRST.index)
            if all(state == LOADS for state in states.values()):
                break
        if lacking := [name for name, state in states.items() if state in (UNLISTED, OTHER_ABI, ABSENT)]:
            for library, bundled in _wheel_copies(image):
                for provider in bundled.intersection(lacking):
                    first, states[provider] = first or library, LINKED_ONLY
    except TooMuchWork:
        gave_up = True
    return Verbs(first, states, dict(image.damage), dict(image.unreadable), gave_up)


class _Build:
    """One copy of libibverbs, and where it looks."""

    def __init__(self, image: Image, library: str) -> None:
        self._image = image
        content = image.read(library, MAX_LIBRARY)
        at = content.rfind(_PLUGIN_FORMAT)
        plugin_name = content[at : at + 32].partition(b".so\0")[0] if at >= 0 else b""
        self._abi = os.fsdecode(plugin_name.removeprefix(_PLUGIN_FORMAT))
        self._suffix = f"-rdmav{self._abi}.so"
        self._configuration = _compiled_path(content, b"/libibverbs.d", b"\0")
        self._plugins = _compiled_path(content, b"", b"/" + _PLUGIN_FORMAT)
        self._own_directory = library.rpartition("/")[0]

    def judge(self, provider: str) -> str:
        if not (self._abi.isascii() and self._abi.isdecimal() and self._configuration):
            return UNKNOWN  # Such as a build with its providers linked in.
        state = self._state(provider)
        if state != LOADS and provider in _SUCCESSORS:
            return min(state, self._state(_SUCCESSORS[provider]), key=_BEST_FIRST.index)
        return state

    def _state(self, provider: str) -> str:
        tried = set()
        for name in self._listed_names(provider):
            if name not in tried and name.rpartition("/")[2].removeprefix("lib") == provider:
                if self._loads(name):
                    return LOADS
                tried.add(name)
        # A provider that is a library in its own right registers itself in a program that links it.
        shared = self._find(f"lib{provider}.so.1")
        if shared and self._fits(shared):
            return LINKED_ONLY
        if not tried and self._loads(provider):
            return UNLISTED
        beside = self._image.entries(self._plugins or self._own_directory)
        others = [name for name in beside if name.startswith(f"lib{provider}-rdmav")]
        return OTHER_ABI if shared or any(not name.endswith(self._suffix) for name in others) else ABSENT

    def _listed_names(self, provider: str) -> Iterator[str]:
        """The drivers that libibverbs is told to load. Any file may name any, but the usual one is first."""
        env = self._image.env
        yield from env.get("RDMAV_DRIVERS", env.get("IBV_DRIVERS", "")).replace(";", ":").split(":")
        yield from self._names_in(f"{provider}.driver")
        for file in self._image.entries(self._configuration):
            yield from self._names_in(file)

    def _names_in(self, file: str) -> list[str]:
        text = os.fsdecode(self._image.read(f"{self._configuration}/{file}", MAX_DRIVER_FILE))
        # Not str.split(): to libibverbs, a carriage return is part of the name.
        lines = ([word for word in line.split(" ") if word] for line in text.replace("\t", " ").split("\n"))
        return [words[1] for words in lines if len(words) > 1 and words[0] == "driver"]

    def _loads(self, name: str) -> bool:
        if name.startswith("/"):
            return self._image.is_library(name + self._suffix)
        file = f"lib{name}{self._suffix}"
        return bool((self._plugins and self._image.is_library(f"{self._plugins}/{file}")) or self._find(file))

    def _find(self, file: str) -> str:
        """The library's own directory stands for its RPATH."""
        beside = f"{self._own_directory}/{file}"
        return beside if self._image.is_library(beside) else self._image.library(file)

    def _fits(self, shared: str) -> bool:
        content = self._image.read(shared, MAX_LIBRARY)
        return b"IBVERBS_PRIVATE_" not in content or f"IBVERBS_PRIVATE_{self._abi}\0".encode() in content


def _compiled_path(content: bytes, ending: bytes, followed_by: bytes) -> str:
    """The absolute path with this ending that a C string starts with, or ""."""
    at = content.rfind(ending + followed_by)
    if at < 0:
        return ""
    text = content[max(at - 4096, 0) : at].rpartition(b"\0")[2] + ending
    return os.fsdecode(b"".join(text.partition(b"/")[1:]))


def _wheel_copies(image: Image) -> Iterator[tuple[str, set[str]]]:
    """Each libibverbs that a Python wheel bundles, as NAME.libs/libibverbs-HASH.so.1, and what is with it."""
    for prefix in image.prefixes():
        pythons = [name for name in image.entries(f"{prefix}/lib") if name.startswith("python3")]
        for site in (f"{prefix}/lib/{name}/{kind}-packages" for name in pythons for kind in ("site", "dist")):
            for folder in (f"{site}/{name}" for name in image.entries(site) if name.endswith(".libs")):
                files = {name.partition("-")[0].removeprefix("lib"): name for name in image.entries(folder)}
                if "ibverbs" in files and image.is_library(library := f"{folder}/{files['ibverbs']}"):
                    yield library, set(files)
