"""The admin's limits."""

from __future__ import annotations

import os

from devhook.errors import BadInput
from devhook.files import read_document
from devhook.request import device_key
from devhook.schemas import validate
from devhook.schemas.policy import POLICY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.model import Device
    from devhook.schemas import Json

POLICY_PATH = "/etc/devhook/policy.toml"


class Policy:
    def __init__(self, settings: Json, name: str = POLICY_PATH) -> None:
        validate(settings, POLICY, name)
        self.name = name
        self.settings = settings
        top = _with_defaults(settings, POLICY)
        rdma, nvidia, vfio = top["rdma"], top["nvidia"], top["vfio"]
        self.deny = {_denied_key(selector, name) for selector in top["deny"]}
        self.allow_namespaces: list[str] = top["allow_namespaces"]
        self.require_lasting: bool = top["require_lasting"]
        self.management: dict[str, str] = {"umad": rdma["umad"], "issm": rdma["issm"]}
        self.port_down: str = rdma["port_down"]
        self.low_memlock: str = rdma["low_memlock"]
        self.hide_sysfs: bool = rdma["hide_sysfs"]
        self.topology_file: str = rdma["topology_file"]
        self.nvidia_mode: str = nvidia["mode"]
        self.libraries: bool = nvidia["libraries"]
        self.driver_root: str = nvidia["driver_root"]
        self.mdev: bool = vfio["mdev"]
        self.passthrough: bool = vfio["passthrough"]
        self.expect: dict[str, int] = top["expect"]
        # A relative path would be looked up from the bundle, which the image's author can reach.
        paths = {"rdma.topology_file": self.topology_file or "/", "nvidia.driver_root": self.driver_root}
        for key, path in paths.items():
            if not path.startswith("/") or not path.isprintable():
                raise BadInput(f"{name}: {key}: {path!r} is not an absolute path")

    def denies(self, device: Device) -> bool:
        """Denying a function denies all that is on it."""
        return not self.deny.isdisjoint(device.deny_keys())

    def hands_out(self, kind: str) -> bool:
        gpus = self.nvidia_mode != "off"
        return {"gpu": gpus, "mig": gpus, "mdev": self.mdev, "vgpu": self.mdev, "vfio": self.passthrough}.get(
            kind, True
        )


def load_policy(path: str | None = None) -> Policy:
    if path is None:
        path = POLICY_PATH
        try:
            os.lstat(path)
        except FileNotFoundError:
            return Policy({})
        except OSError:
            pass  # Reading it says why. A policy that cannot be seen must not pass for none.
    text = read_document(path)
    settings = read_plain_toml(text)
    return Policy(_read_toml(text, path) if settings is None else settings, path)


def _with_defaults(settings: Json, schema: Json) -> Json:
    return {
        key: settings.get(key, rule["default"])
        if "default" in rule
        else _with_defaults(settings.get(key, {}), rule)
        for key, rule in schema["properties"].items()
    }


def _denied_key(selector: str, name: str) -> str:
    """An entry that could never match would deny nothing, silently, so it is an error."""
    key = str(device_key(selector.strip()))
    counted = len(key) < 12 and key.replace("-", "").replace(":", "").isdigit()
    if counted or key.lower() in ("", "all", "none", "void", "auto") or any(mark in key for mark in ", ^*"):
        raise BadInput(f"{name}: deny: {selector!r} is not one device's BDF, name or UUID")
    return key


def _read_toml(text: str, name: str) -> Json:
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"{name}: not valid TOML: {error}") from None


def read_plain_toml(text: str) -> Json | None:
    """Read `[table]` and one-line `key = value`, or return None: tomllib would double the hook's time."""
    root: Json = {}
    table = root
    for line in text.replace("\r\n", "\n").split("\n"):
        if not line.replace("\t", " ").isprintable():
            return None
        line = line.partition("#")[0].strip()
        if not line:
            continue
        value: object
        if line[0] == "[" and line[-1] == "]":
            table, key, value = root, line[1:-1], {}
        else:
            key, _, written = (part.strip() for part in line.partition("="))
            value = _plain_value(written)
        if value is None or key in table or not (key.isascii() and key.isidentifier()):
            return None
        table[key] = value
        if isinstance(value, dict):
            table = value
    return root


def _plain_value(text: str, in_array: bool = False) -> object:
    if text in ("true", "false"):
        return text == "true"
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text) if text == str(int(text)) else None
    if text.count('"') == 2 and text[0] == text[-1] == '"' and "\\" not in text:
        return text[1:-1]
    if text[:1] == "[" and text[-1:] == "]" and not in_array:
        inner = text[1:-1].strip()
        items = [_plain_value(item.strip(), True) for item in inner.split(",")] if inner else []
        return None if None in items else items
    return None
