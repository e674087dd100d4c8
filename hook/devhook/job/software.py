"""What an image has installed, as the job's programs will find it."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from devhook.linux.image import Image, shown
from devhook.linux.loader import Library, Loaded, Loader
from devhook.linux.loader_formats import Links

_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(15, 5, -1)))
# Environments that an entry point or `uv run` activates. The first is in the working directory.
_OTHER_PREFIXES = (".venv", "/opt/venv", "/venv", "/app/.venv", "/app/venv", "/opt/conda")
_DEFAULT_PATH = "/usr/local/bin:/usr/bin"
_MAX_PREFIXES = 64
# Packages that send their data through UCX.
UCX_PACKAGES = ("nixl", "ucxx", "ucp")


class Torch(NamedTuple):
    directory: str
    version: str
    # Each is empty unless it was built for that.
    cuda: str
    hip: str
    xpu: str

    @property
    def site(self) -> str:
        return self.directory.rpartition("/")[0]


class Lack(NamedTuple):
    """The first link that is missing between a job and a device."""

    clause: str
    remedy: str


def lack_in(loaded: Loaded) -> Lack | None:
    remedy = (
        f"add {shown(loaded.missing)} to the image" if loaded.missing else "use a build that fits the image"
    )
    return Lack(f"the image's {loaded.lack}", remedy) if loaded.lack else None


class Software:
    def __init__(self, image: Image, uid: int = 0) -> None:
        self.image, self.loader = image, Loader(image)
        self.home = image.env.get("HOME") or ("/nonexistent" if uid else "/root")

    @cached_property
    def prefixes(self) -> list[str]:
        """Where its programs are installed: the parent of each entry of PATH, and CONDA_PREFIX."""
        env = self.image.env
        parents = [each.rstrip("/").rpartition("/")[0] for each in env.get("PATH", _DEFAULT_PATH).split(":")]
        prefixes = dict.fromkeys([*parents[:_MAX_PREFIXES], env.get("CONDA_PREFIX", "")])
        return [prefix for prefix in prefixes if prefix and self.image.exists(prefix)]

    def may_set(self, variable: str) -> bool:
        """Says whether a script that every shell runs has it, as in NVIDIA's framework images."""
        scripts = (path for name in ("ENV", "BASH_ENV") if (path := self.image.env.get(name)))
        return any(variable.encode() in self.image.read_optional(path) for path in scripts)

    def in_use(self, name: str) -> Library | None:
        """Returns the copy beside the first program on PATH that has one, or else the loader's."""
        own = (self.loader.find(f"{prefix}/lib/{name}") for prefix in self.prefixes if prefix != "/usr")
        return next(filter(None, own), None) or self.loader.find(name)

    def imported(self, path: str) -> Library | None:
        """Returns a package's library as its Python loads it. That of a conda prefix has an RPATH."""
        prefix = path.partition("/lib/python")[0]
        rpath = f"{prefix}/lib" if prefix != path and self.image.exists(f"{prefix}/conda-meta") else ""
        return self.loader.find(path, Library("", Links("", (), rpath, None, (), frozenset()), None))

    def copies(self, name: str) -> Iterator[Library]:
        """Yields the loader's copy, and then that of each conda prefix, whose programs reach it by RPATH."""
        yield from filter(None, [self.loader.find(name)])
        yield from self.condas_copies(name)

    def condas_copies(self, name: str) -> Iterator[Library]:
        for prefix in self.prefixes:
            if prefix == self.image.env.get("CONDA_PREFIX") or self.image.exists(f"{prefix}/conda-meta"):
                yield from filter(None, [self.loader.find(f"{prefix}/lib/{name}")])

    @cached_property
    def environments(self) -> list[list[str]]:
        """The directories of packages of each Python that the job may run, with that on its PATH first."""
        image = self.image
        sites = [os.path.join(image.cwd, each) for each in image.env.get("PYTHONPATH", "").split(":") if each]
        sites, others, spare = sites[:_MAX_PREFIXES], list(_OTHER_PREFIXES), list[list[str]]()
        for prefix in (f"{self.home}/.local", *self.prefixes):
            newest, *older = self._sites(prefix) or [[]]
            sites, spare = sites + newest, spare + older
            if marks := image.present(prefix, ("conda-meta", "pyvenv.cfg")):
                others.append(prefix)
                # Such a Python sees no package of the system's, unless it is told to.
                if b"packages = true" not in image.read_optional(f"{prefix}/{marks[-1]}"):
                    break
        others = [path for each in others if image.exists(path := os.path.join(image.cwd, each))]
        others += [f"{each}/envs/{name}" for each in others for name in image.entries(f"{each}/envs")]
        unused = (prefix for prefix in dict.fromkeys(others[:_MAX_PREFIXES]) if prefix not in self.prefixes)
        spare += [each for prefix in unused for each in self._sites(prefix)]
        return [sites, *spare] if sites or spare else []

    def _sites(self, prefix: str) -> list[list[str]]:
        """Returns those of each version of Python, newest first."""
        present, found = self.image.present, dict[str, list[str]]()
        for lib in present(prefix, ("lib", "lib64")):
            for python in present(f"{prefix}/{lib}", _PYTHONS):
                names = present(top := f"{prefix}/{lib}/{python}", ("site-packages", "dist-packages"))
                found.setdefault(python, []).extend(f"{top}/{name}" for name in names)
        return [sites for sites in found.values() if sites]

    @property
    def is_conda(self) -> bool:
        return any(self.image.exists(f"{prefix}/conda-meta") for prefix in self.prefixes)

    def packages(self, path: str, on_path: bool = False) -> list[str]:
        """Returns the copy of a package's file that each environment imports, or only that on PATH."""
        found = (
            next((f"{site}/{path}" for site in sites if self.image.exists(f"{site}/{path}")), "")
            for sites in self.environments[: 1 if on_path else None]
        )
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def listing(self) -> list[str]:
        """The path of everything that is installed for Python. Reading it is slow."""
        sites = dict.fromkeys(site for sites in self.environments for site in sites)
        found = [f"{site}/{name}" for site in sites for name in self.image.entries(site)]
        for site in sites:  # PYTHONPATH may lead to a directory of data.
            self.image.damage.pop(site, None)
        return found

    @cached_property
    def wheels(self) -> list[str]:
        """Each as NAME-VERSION."""
        names = (path.rpartition("/")[2].lower() for path in self.listing)
        return [name.removesuffix(".dist-info") for name in names if name.endswith(".dist-info")]

    def version_of(self, start: str) -> tuple[int, ...]:
        """Returns the version of the first wheel whose name starts so."""
        return next((numbers(each.partition("-")[2]) for each in self.wheels if each.startswith(start)), ())

    @cached_property
    def torches(self) -> list[Torch]:
        builds = []
        for path in self.packages("torch/version.py"):
            lines = (line.partition("=") for line in os.fsdecode(self.image.read(path, 65536)).splitlines())
            said = {name.partition(":")[0].strip(): value.strip(" '\"") for name, _, value in lines}
            values = (
                said.get(name, "").removesuffix("None") for name in ("__version__", "cuda", "hip", "xpu")
            )
            builds += [Torch(path.rpartition("/")[0], *values)] if "cuda" in said else []
        return builds

    @cached_property
    def collectives(self) -> str:
        """The path of the file that has the job's NCCL or RCCL, or "". Older PyTorch has it built in."""
        for torch in (torch for torch in self.torches if torch.cuda or torch.hip):
            own = (f"{torch.site}/nvidia/nccl/lib/libnccl.so.2", f"{torch.directory}/lib/librccl.so")
            return next(filter(self.image.exists, own), "") or self._systems_collectives or torch.directory
        return next(iter(self.packages("nvidia/nccl/lib/libnccl.so.2")), "") or self._systems_collectives

    @property
    def nccl_version(self) -> tuple[int, ...]:
        """Empty where neither a wheel's name nor the file's says it."""
        named = numbers(self.image.real_name(self.collectives).removeprefix("libnccl.so."))
        return named if len(named) > 1 else self.version_of("nvidia_nccl")

    @property
    def _systems_collectives(self) -> str:
        copies = (copy for name in ("libnccl.so.2", "librccl.so.1") for copy in self.copies(name))
        by_rpath = filter(self.image.exists, ["/opt/rocm/lib/librccl.so.1"])
        return next((copy.path for copy in copies), "") or next(by_rpath, "")


def numbers(text: str) -> tuple[int, ...]:
    """Returns the numbers that a version starts with."""
    head = text[: len(text) - len(text.lstrip("0123456789."))]
    return tuple(int(part) for part in head.split(".") if 0 < len(part) < 10)
