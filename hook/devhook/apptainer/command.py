"""What an `apptainer` command line asks for, read together with its variables and the site's settings."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from devhook.linux.files import read_attribute
from devhook.linux.rooted import Root
from devhook.model.caller import BY_OPTION
from devhook.model.checks import CONTAINER, DRIVER_FILES, PARTIAL, Finding
from devhook.model.spec import Given
from devhook.request import parse_env

_ACTIONS = (["exec"], ["run"], ["shell"], ["instance", "start"], ["instance", "run"])
_PREFIXES = ("SINGULARITY", "APPTAINER")
_SHORT_GLOBALS = {"c": "config", "s": "silent"}
_SHORT = {
    **{"B": "bind", "H": "home", "o": "overlay", "S": "scratch", "W": "workdir", "s": "shell"},
    **{"c": "contain", "C": "containall", "w": "writable", "h": "help"},
}
# The options that take a value. After one that is missing here, later ones go unread.
WITH_VALUE = frozenset(
    """add-caps app apply-cgroups authfile bind blkio-weight blkio-weight-device cdi-dirs config containlibs
    cpu-shares cpus cpuset-cpus cpuset-mems cwd device dmtcp-launch dmtcp-restart dns docker-host
    docker-password docker-username drop-caps env env-file fusemount home hostname memory memory-reservation
    memory-swap mount netns-path network network-args no-env no-mount overlay pem-path pid-file pids-limit pwd
    runscript-timeout scratch security shell tmpdir workdir""".split()  # noqa: SIM905
)
_OTHER_VARIABLES = {"bind": ("BIND", "BINDPATH"), "config": ("CONFIG_FILE",)}
# Only Apptainer can put a GPU's driver in its read-only root. The option is for this family.
DRIVER_OPTION, DRIVER_FAMILY, DRIVER_VARIABLE = "--nv", "nvidia", "NVIDIA_VISIBLE_DEVICES"
_DRIVER = "libcuda.so.1"

Options = dict[str, list[str]]


class Command:
    """Its `image` is empty unless it starts a container."""

    def __init__(self, program: str, words: Sequence[str], env: Mapping[str, str]) -> None:
        self.words, self.env, self.options = list(words), env, Options()
        start = self._read_options(0, _SHORT_GLOBALS)
        action = next((each for each in _ACTIONS if self.words[start : start + len(each)] == each), [])
        self._after_options = self._read_options(start + len(action), _SHORT)
        rest = [word for word in self.words[self._after_options :] if word != "--"]
        is_start = action and rest and not rest[0].startswith("instance://") and "help" not in self.options
        self.image = rest[0] if is_start else ""
        # Read now, since these may have paths that count from the working directory.
        self.passed = self._read_passed()
        self.site = _site_settings(program, self._values("config"))

    def _read_options(self, at: int, short: Mapping[str, str]) -> int:
        """Returns the position of the first word that is no option."""
        while at < len(self.words) and (word := self.words[at]).startswith("-") and word.strip("-"):
            at += 1
            for name, value in _split(word, short):
                if value is None and name in WITH_VALUE:
                    value, at = "".join(self.words[at : at + 1]), at + 1
                self.options.setdefault(name, []).append("true" if value is None else value)
        return at

    def _values(self, option: str) -> list[str]:
        """Its variable comes first, so that the last value is the one that counts."""
        keys = _OTHER_VARIABLES.get(option) or (option.upper().replace("-", "_"),)
        inherited = (self.env.get(f"{prefix}_{key}", "").strip() for prefix in _PREFIXES for key in keys)
        return [*filter(None, inherited), *self.options.get(option, ())]

    def has(self, *options: str) -> bool:
        return any("".join(self._values(each)[-1:]).lower() in ("1", "t", "true") for each in options)

    def with_options(self, options: Sequence[str]) -> list[str]:
        return [*self.words[: self._after_options], *options, *self.words[self._after_options :]]

    @property
    def takes_mounts(self) -> bool:
        """Says whether a file can be mounted where the image has none, and its scripts will then be read."""
        has_layer = {self.site.get(f"enable {kind}") for kind in ("overlay", "underlay")} != {"no"}
        return has_layer and self.site.get("user bind control") != "no" and not self.has("writable", "boot")

    @property
    def _is_contained(self) -> bool:
        return self.has("contain", "containall", "compat", "boot") or self.site.get("mount dev") == "minimal"

    def given(self) -> Given:
        """Returns what the container gets of /dev, apart from NVIDIA's nodes."""
        if "/dev" in self.bound_nodes or not self._is_contained:
            return Given(whole_dev=True)
        return Given(self.bound_nodes | ({"/dev/kfd", "/dev/dri"} if self.has("rocm") else set()))

    @property
    def bound_nodes(self) -> frozenset[str]:
        """The paths in /dev that its user binds."""
        mounts = " ".join((*self._values("bind"), *self._values("mount")))
        return frozenset(
            p.rstrip("/") for p in re.findall(r"(?<![^\s,=])/dev(?:/[^\s,:]*|(?![^\s,:]))", mounts)
        )

    @property
    def _by_toolkit(self) -> bool:
        return self.has("nvccli") or self.site.get("use nvidia-container-cli") == "yes"

    def lacking_driver(self, root: Root) -> list[Finding]:
        """For a container with GPUs. Apptainer passes over a library that it does not find."""
        if self._by_toolkit or root.stat(f"/.singularity.d/libs/{_DRIVER}"):
            return []
        text = f"Apptainer has found no {_DRIVER} to give it, by ldconfig and its nvliblist.conf"
        finding = DRIVER_FILES.meaning(PARTIAL).finding(CONTAINER, text, "install the driver's libraries")
        # --nv alone may be for graphics.
        return [finding._replace(origin=BY_OPTION) if self.has("nv") else finding]

    def _read_passed(self) -> dict[str, str]:
        """Returns the variables that it sets for the container alone. A shell will evaluate them."""
        files = (path for value in self._values("env-file") for path in value.split(","))
        text = "\n".join(read_attribute(path) for path in files if os.path.isfile(path))
        lines = re.findall(r"""(?m)^\s*(?:export\s+)?(\w+)=("[^"]*"|'[^']*'|\S*)""", text)
        found = {
            name.removeprefix(f"{prefix}ENV_"): value
            for prefix in _PREFIXES
            for name, value in self.env.items()
            if name.startswith(f"{prefix}ENV_")
        }
        found |= {name: value.strip("\"'") for name, value in lines}
        for value in self.options.get("env", ()):
            found |= parse_env(each.strip('"') for each in re.split(r',(?="?\w+=)', value))
        return found

    def gpus_by_option(self, asked: Mapping[str, str]) -> tuple[dict[str, str], frozenset[str]]:
        """Returns variables that say what its options do, and the families that it leaves to Apptainer."""
        takes_all = self.has("nv", "nvccli") and not (self._by_toolkit and self._is_contained)
        env = {DRIVER_VARIABLE: "all"} if takes_all else {}
        env |= {"AMD_VISIBLE_DEVICES": "all"} if self.has("rocm") else {}
        env = {name: value for name, value in env.items() if asked.get(name, "") in ("", "void")}
        # Apptainer heeds neither of these, whoever sets them.
        env |= {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility", "NVIDIA_DISABLE_REQUIRE": "1"}
        return env, frozenset([DRIVER_FAMILY, *["amd"] * ("AMD_VISIBLE_DEVICES" in env)])


def _split(word: str, short: Mapping[str, str]) -> Iterator[tuple[str, str | None]]:
    """Yields each option of a word, with the value that the word has for it."""
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        yield name, value if equals else None
        return
    for at, letter in enumerate(word[1:], 2):
        name, rest = short.get(letter, letter), word[at:]
        if rest and (name in WITH_VALUE or rest[0] == "="):
            yield name, rest.removeprefix("=")
            return
        yield name, None


def _site_settings(program: str, chosen: Sequence[str]) -> dict[str, str]:
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(program)))
    # Packages have theirs in /etc, and a relocated package has it beside its usr.
    paths = (*chosen[-1:], *(f"{top}/etc/apptainer/apptainer.conf" for top in (prefix, f"{prefix}/..", "")))
    text = next(filter(None, map(read_attribute, paths)), "")
    return {key: value.lower() for key, value in re.findall(r"(?m)^\s*([a-z][\w -]*?)\s*=[ \t]*(\S*)", text)}
