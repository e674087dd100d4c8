"""Where podman, CRI-O and enroot look for hooks."""

import glob
import json
import os
import shutil
import tomllib
from typing import Any, NamedTuple

from devhook.errors import BadInput
from devhook.install.guards import HOOK_JSON
from devhook.linux.child import find_program
from devhook.linux.files import read_document

DEFAULT_HOOKS = "/usr/share/containers/oci/hooks.d"


class OciEngine(NamedTuple):
    # Later files override earlier ones.
    configs: tuple[str, ...]
    table: str
    drop_in: str

    def settings(self, key: str, kind: type, without: str = "") -> list[Any]:
        """The key's value in each file that sets it."""
        values = []
        paths = (path for pattern in self.configs for path in _matches(pattern) if os.path.isfile(path))
        for path in (path for path in paths if path != without):
            try:
                value = tomllib.loads(read_document(path))
                for name in f"{self.table}.{key}".split("."):
                    value = value[name]
                if not isinstance(value, kind):
                    raise TypeError(f"{key} has the wrong type")
                values.append(value)
            except KeyError:
                continue
            except (ValueError, TypeError) as error:
                raise BadInput(f"{path}: not a valid configuration: {error}") from None
        return values

    def hook_directories(self, with_drop_in: bool = True) -> list[str]:
        directories = [DEFAULT_HOOKS]
        for listed in self.settings("hooks_dir", list, "" if with_drop_in else self.drop_in):
            kept = directories if {"append": True} in listed else []
            directories = kept + [entry for entry in listed if isinstance(entry, str)]
        return directories

    def hook_file(self) -> str:
        """The copy that counts, which is the one in the last directory, or ""."""
        paths = (os.path.join(directory, HOOK_JSON) for directory in reversed(self.hook_directories()))
        return next(filter(os.path.lexists, paths), "")

    def drop_in_text(self, directories: list[str]) -> str:
        return f"# Written by `devhook install`.\n[{self.table}]\nhooks_dir = {json.dumps(directories)}\n"


def _matches(pattern: str) -> list[str]:
    """In the order of a walk: CRI-O also reads subdirectories and hidden files."""
    return sorted(glob.glob(pattern, recursive=True, include_hidden=True), key=lambda path: path.split("/"))


def _podman() -> OciEngine:
    # One that was built for another prefix, as conda-forge's is, reads its configuration only there.
    prefix = os.path.normpath(f"{shutil.which('podman') or '/usr/bin/podman'}/../..")
    if prefix not in ("/", "/usr") and os.path.exists(f"{prefix}/share/containers/containers.conf"):
        share, etc = f"{prefix}/share/containers", f"{prefix}/etc/containers"
    else:
        share, etc = "/usr/share/containers", "/etc/containers"
    configs = (f"{share}/containers.conf", f"{etc}/containers.conf", f"{etc}/containers.conf.d/*.conf")
    return OciEngine(configs, "engine", f"{etc}/containers.conf.d/zz-devhook.conf")


OCI_ENGINES = {
    "podman": _podman(),
    "crio": OciEngine(
        ("/etc/crio/crio.conf", "/etc/crio/crio.conf.d/**"),
        "crio.runtime",
        "/etc/crio/crio.conf.d/zz-devhook.conf",
    ),
}


def is_installed(engine: str) -> bool:
    return bool(shutil.which(engine) or find_program(engine))


def enroot_hooks() -> str:
    # A package puts its configuration in /etc, and `make install` in /usr/local/etc.
    from_source = (shutil.which("enroot") or find_program("enroot")).startswith("/usr/local/")
    default = (
        "/usr/local/etc/enroot" if from_source and os.path.isdir("/usr/local/etc/enroot") else "/etc/enroot"
    )
    return os.path.abspath(f"{os.environ.get('ENROOT_SYSCONF_PATH') or default}/hooks.d")
