"""The admin's limits."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from devhook.errors import IGNORE, REFUSE, WARN, BadInput, explain
from devhook.families import FAMILIES, all_checks, variables
from devhook.families.interface import Setting
from devhook.formats.fields import Mismatch, count, read_typed, typed
from devhook.linux.files import exists, list_directory, read_document
from devhook.model import Json
from devhook.model.selection import device_key, parse_selection

POLICY_PATH = "/etc/devhook/policy.toml"
# The Helm chart's, which its agent leaves beside its own copy of the packaged build.
CLUSTER_POLICY = "cluster-policy.json"

_TOP = {
    "hosts": Setting([]),
    "enforce": Setting(True),
    "deny": Setting([]),
    "allow_namespaces": Setting([]),
    "require_lasting": Setting(True),
    "show_warnings": Setting(True),
    "kubernetes": {"hide_sysfs": Setting(False), "tune": Setting(False)},
}


class Policy:
    def __init__(self, settings: Json, name: str = POLICY_PATH) -> None:
        self.name = name
        self.settings = settings
        # The file that set each value, by its dotted key.
        self.origins = dict.fromkeys(dotted(settings), name) if isinstance(settings, dict) else {}
        top = read_typed(_with_defaults, settings, policy_schema, name)
        self.deny = frozenset(_denied_key(selector, name) for selector in top["deny"])
        self.allow_namespaces: list[str] = top["allow_namespaces"]
        self.enforce: bool = top["enforce"]
        self.defaults = {
            variable: selection._replace(is_default=True)
            for family in FAMILIES
            for variable in family.variables
            if (
                selection := parse_selection(
                    variable, top["defaults"][variable], family.takes_auto, family.spell
                )
            )
        }
        self.require_lasting: bool = top["require_lasting"]
        self.show_warnings: bool = top["show_warnings"]
        self.hides_in_pods: bool = top["kubernetes"]["hide_sysfs"]
        self.tunes_pods: bool = top["kubernetes"]["tune"]
        # Why these defaults stand in for the real policy, if they do.
        self.error: BadInput | None = None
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

    def allows(self, namespace: str | None) -> bool:
        """Whether its pods may take devices by variable. One that is not certain matches no pattern."""
        if not (namespace and self.allow_namespaces):
            return False
        from fnmatch import fnmatchcase

        return any(fnmatchcase(namespace, pattern) for pattern in self.allow_namespaces)


def load_policy(path: str | None = None) -> Policy:
    """One file, or by default this machine's own files, each merged over those before it."""
    if path is not None:
        return Policy(read_settings(path), path)
    files = ((each, read_settings(each)) for each in policy_files())
    policies = [Policy(settings, each) for each, settings in files if _is_for_this_host(settings)]
    if len(policies) < 2:
        return policies[0] if policies else Policy({})
    merged: Json = {}
    for policy in policies:
        for key, value in policy.settings.items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, dict) else value
    merged.pop("hosts", None)
    whole = Policy(merged, f"the policy under {os.path.dirname(POLICY_PATH)}")
    whole.origins = {key: name for policy in policies for key, name in policy.origins.items()}
    return whole


def policy_or_default() -> Policy:
    """For a container that asks for nothing, which no error in the policy may stop."""
    try:
        return load_policy()
    except BadInput:
        return Policy({})


def policy_files() -> list[str]:
    """The cluster's policy counts only where the host has none, and so can never loosen the host's."""
    own = hosts_policy_files()
    clusters = f"{os.path.dirname(sys.executable)}/{CLUSTER_POLICY}"
    return [clusters] if not own and getattr(sys, "frozen", False) and exists(clusters) else own


def hosts_policy_files() -> list[str]:
    directory = f"{POLICY_PATH.removesuffix('.toml')}.d"
    try:
        os.lstat(POLICY_PATH)
        paths = [POLICY_PATH]
    except FileNotFoundError:
        paths = []
    except OSError:
        return [POLICY_PATH]  # Reading it says why. A policy that cannot be seen must not pass for none.
    try:
        names = list_directory(directory)
    except OSError as error:
        raise BadInput(explain(error)) from None
    return paths + [f"{directory}/{name}" for name in names if name.endswith(".toml") and name[0] != "."]


def _is_for_this_host(settings: Json) -> bool:
    """A file for other hosts is judged no further, so that a mistake in it spares this one."""
    patterns = settings.get("hosts")
    if not (patterns and isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        return True
    from devhook.model.hostlist import has_name

    name = os.uname().nodename.lower()
    return any(
        has_name(pattern.lower(), each) for pattern in patterns for each in (name, name.partition(".")[0])
    )


def dotted(settings: Json) -> Json:
    tables = ((key, value) for key, value in settings.items() if isinstance(value, dict))
    plain = {key: value for key, value in settings.items() if not isinstance(value, dict) and key != "hosts"}
    return plain | {f"{table}.{key}": value for table, members in tables for key, value in members.items()}


def read_settings(path: str) -> Json:
    from devhook.formats.documents import parse_toml, read_json

    return read_json(path) if path.endswith(f"/{CLUSTER_POLICY}") else parse_toml(read_document(path), path)


def _layout() -> Mapping[str, Any]:
    """Every key: a Setting, or a table of them."""
    levels = (IGNORE, WARN, REFUSE)
    return {
        **_TOP,
        **{family.name: family.settings for family in FAMILIES if family.settings},
        "defaults": dict.fromkeys(variables(), Setting("")),
        "expect": {key: Setting(0) for family in FAMILIES for key in family.expect},
        "checks": {check.id: Setting(check.default, levels) for check in all_checks() if check.adjustable},
    }


def _with_defaults(settings: object, layout: Mapping[str, Any] | None = None) -> Json:
    layout = _layout() if layout is None else layout
    written: Json = typed(settings, dict)
    if written.keys() - layout.keys():
        raise Mismatch
    return {
        key: (_value(written[key], rule) if key in written else rule.default)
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
