"""The admin's limits."""

import os
from collections.abc import Mapping
from typing import Any

from devhook.errors import IGNORE, REFUSE, WARN, BadInput
from devhook.families import FAMILIES, all_checks
from devhook.families.interface import Setting
from devhook.formats.fields import Mismatch, count, read_typed, typed
from devhook.linux.files import read_document
from devhook.model import Json
from devhook.model.selection import device_key

POLICY_PATH = "/etc/devhook/policy.toml"

_TOP = {
    "deny": Setting([]),
    "allow_namespaces": Setting([]),
    "require_lasting": Setting(True),
    "show_warnings": Setting(True),
}


class Policy:
    def __init__(self, settings: Json, name: str = POLICY_PATH) -> None:
        self.name = name
        self.settings = settings
        top = read_typed(_with_defaults, settings, policy_schema, name)
        self.deny = frozenset(_denied_key(selector, name) for selector in top["deny"])
        self.allow_namespaces: list[str] = top["allow_namespaces"]
        self.require_lasting: bool = top["require_lasting"]
        self.show_warnings: bool = top["show_warnings"]
        self.expect: dict[str, int] = top["expect"]
        # Each family's own settings, by its name.
        self.tables: dict[str, Json] = {family.name: top.get(family.name, {}) for family in FAMILIES}
        # The levels that [checks] sets, and the level of every check that it could.
        self.checks: dict[str, str] = settings.get("checks", {})
        self.levels: dict[str, str] = top["checks"]
        for family in FAMILIES:
            for key, setting in family.settings.items():
                value = self.tables[family.name][key]
                if setting.level_of and setting.level_of not in self.checks:
                    self.levels[setting.level_of] = value
                # A relative path would be looked up from the bundle, which the image's author can reach.
                if (
                    setting.is_path
                    and value != setting.default
                    and (value[:1] != "/" or not value.isprintable())
                ):
                    raise BadInput(f"{name}: {family.name}.{key}: {value!r} is not an absolute path")


def load_policy(path: str | None = None) -> Policy:
    if path is None:
        path = POLICY_PATH
        try:
            os.lstat(path)
        except FileNotFoundError:
            return Policy({})
        except OSError:
            pass  # Reading it says why. A policy that cannot be seen must not pass for none.
    return Policy(read_settings(path), path)


def read_settings(path: str) -> Json:
    from devhook.formats.documents import parse_toml

    return parse_toml(read_document(path), path)


def _layout() -> Mapping[str, Any]:
    """Every key: a Setting, or a table of them."""
    levels = (IGNORE, WARN, REFUSE)
    return {
        **_TOP,
        **{family.name: family.settings for family in FAMILIES if family.settings},
        "expect": {key: Setting(0) for family in FAMILIES for key in family.expect},
        "checks": {check.id: Setting(check.default, levels) for check in all_checks() if check.adjustable},
    }


def _with_defaults(settings: object, layout: Mapping[str, Any] | None = None) -> Json:
    layout = _layout() if layout is None else layout
    written: Json = typed(settings, dict)
    if written.keys() - layout.keys():
        raise Mismatch
    return {
        key: _value(written.get(key, rule.default), rule)
        if isinstance(rule, Setting)
        else _with_defaults(written.get(key, {}), rule)
        for key, rule in layout.items()
    }


def _value(value: Any, setting: Setting) -> object:
    typed(value, type(setting.default))
    if setting.choices and value not in setting.choices:
        raise Mismatch
    if isinstance(value, list):
        return [typed(item, str) for item in value]
    return count(value) if type(value) is int else value


def policy_schema() -> Json:
    from devhook.formats.schema import COUNT, FLAG, TEXT, array, one_of, published, record

    def schema(rule: Setting | Mapping[str, Any]) -> Json:
        if not isinstance(rule, Setting):
            return record({key: schema(member) for key, member in rule.items()}, closed=True)
        plain: Json = {bool: FLAG, int: COUNT, str: TEXT, list: array(TEXT)}[type(rule.default)]  # type: ignore[assignment]
        return {**(one_of(*rule.choices) if rule.choices else plain), "default": rule.default}

    return published("devhook policy", schema(_layout()))


def _denied_key(selector: str, name: str) -> str:
    """An entry that could never match would deny nothing, silently, so it is an error."""
    word = selector.strip()
    for family in FAMILIES:
        word = family.spell(word)
    key = str(device_key(word))
    counted = len(key) < 12 and key.replace("-", "").replace(":", "").isdigit()
    if counted or key.lower() in ("", "all", "none", "void", "auto") or any(mark in key for mark in ", ^*"):
        raise BadInput(f"{name}: deny: {selector!r} is not one device's BDF, name or UUID")
    return key
