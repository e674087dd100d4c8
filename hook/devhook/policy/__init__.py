"""The admin's limits."""

import os
import sys
from contextlib import suppress

from devhook.errors import IGNORE, REFUSE, WARN, BadInput, explain
from devhook.families import FAMILIES, all_checks, key_of, variables
from devhook.families.interface import Setting
from devhook.formats.documents import conform, parse_toml, read_json
from devhook.formats.schema import COUNT, FLAG, TEXT, array, fits, one_of, published, record
from devhook.linux.files import exists, list_directory, read_document
from devhook.model import Json
from devhook.policy.migration import MOVED_LEVELS, moved_levels

POLICY_PATH = "/etc/devhook/policy.toml"
# The Helm chart's, which its agent leaves beside its own copy of the packaged build.
CLUSTER_POLICY = "cluster-policy.json"
MAX_TEST_SECONDS = 3600

_TOP: Json = {
    "hosts": Setting([]),
    "enforce": Setting(True),
    "deny": Setting([]),
    "allow_namespaces": Setting([]),
    "require_lasting": Setting(True),
    "show_warnings": Setting(True),
    "test_at_start": Setting(False),
    "test_seconds": Setting(60),
    "kubernetes": {"hide_sysfs": Setting(False), "tune": Setting(False)},
}


class Policy:
    def __init__(self, settings: Json, name: str = POLICY_PATH) -> None:
        self.name, self.settings = name, settings
        if settings != {}:
            conform(settings, policy_schema(), name)
        # The file that set each value, by its dotted key.
        self.origins = dict.fromkeys(dotted(settings), name)
        # What kept a part of the machine's policy from being read.
        self.error: BadInput | None = None
        top = _with_defaults(settings, _layout())
        self.deny = frozenset(_denied_key(selector, name) for selector in top["deny"])
        self.allow_namespaces: list[str] = top["allow_namespaces"]
        self.enforce: bool = top["enforce"]
        written = ((f, v, top["defaults"][v]) for f in FAMILIES for v in f.variables)
        parsed = (family.parse(variable, value) for family, variable, value in written)
        self.defaults = {each.variable: each._replace(is_default=True) for each in parsed if each}
        self.require_lasting: bool = top["require_lasting"]
        self.show_warnings: bool = top["show_warnings"]
        self.test_at_start: bool = top["test_at_start"]
        self.test_seconds: int = top["test_seconds"]
        if not 0 < self.test_seconds <= MAX_TEST_SECONDS:
            raise BadInput(f"{name}: test_seconds: {self.test_seconds} is not from 1 to {MAX_TEST_SECONDS}")
        self.hides_in_pods: bool = top["kubernetes"]["hide_sysfs"]
        self.tunes_pods: bool = top["kubernetes"]["tune"]
        self.expect: dict[str, int] = top["expect"]
        # Each family's own settings, by its name.
        self.tables: dict[str, Json] = {family.name: top.get(family.name, {}) for family in FAMILIES}
        # The levels that the admin has set.
        self.checks: dict[str, str] = moved_levels(settings) | settings.get("checks", {})
        paths = ((f.name, key, rule) for f in FAMILIES for key, rule in f.settings.items() if rule.is_path)
        for table, key, rule in paths:
            # A relative path would be looked up from the bundle, which the image's author can reach.
            if (value := top[table][key]) != rule.default and (value[:1] != "/" or not value.isprintable()):
                raise BadInput(f"{name}: {table}.{key}: {value!r} is not an absolute path")

    def allows(self, namespace: str | None) -> bool:
        """Says whether its pods may take devices by variable. One that is not certain matches no pattern."""
        if not (namespace and self.allow_namespaces):
            return False
        from fnmatch import fnmatchcase

        return any(fnmatchcase(namespace, pattern) for pattern in self.allow_namespaces)


def load_policy(path: str | None = None) -> Policy:
    """Returns one file's policy, or by default this machine's. Any error in it is raised."""
    policy = usable_policy() if path is None else Policy(read_settings(path), path)
    if policy.error:
        raise policy.error
    return policy


def usable_policy() -> Policy:
    """Returns this machine's files, each merged over those before it, less any keys that have an error."""
    policies, errors, has_lost_top = [], [], False
    try:
        paths = policy_files()
    except BadInput as error:
        paths, errors, has_lost_top = [], [error], True
    for path in paths:
        settings = None
        try:
            if _is_for_this_host(settings := read_settings(path)):
                policies.append(Policy(settings, path))
        except BadInput as error:
            errors.append(error)
            policies.append(Policy(sound := _sound_part(settings), path))
            has_lost_top |= not isinstance(settings, dict) or settings.keys() != sound.keys()
    policy = policies[0] if len(policies) == 1 else _merged(policies)
    if errors:
        policy.error = errors[0]
        # What is lost may be a limit, so no default gives a device. It may also have allowed any namespace.
        policy.defaults = {variable: each for variable, each in policy.defaults.items() if each.none}
        policy.allow_namespaces = policy.allow_namespaces or ["*"] * has_lost_top
    return policy


def layered(layers: list[Json]) -> Json:
    """Each replaces the values that it sets, and leaves a table's other keys."""
    merged: Json = {}
    for key, value in (pair for settings in layers for pair in settings.items()):
        merged[key] = {**merged.get(key, {}), **value} if isinstance(value, dict) else value
    return merged


def _merged(policies: list[Policy]) -> Policy:
    merged = layered([policy.settings for policy in policies])
    merged.pop("hosts", None)
    whole = Policy(merged, f"the policy under {os.path.dirname(POLICY_PATH)}" if policies else POLICY_PATH)
    whole.origins = {key: name for policy in policies for key, name in policy.origins.items()}
    return whole


def _sound_part(settings: object) -> Json:
    """Returns the keys, and the entries of lists, that would make a valid policy each by itself."""

    def is_valid(part: Json) -> bool:
        with suppress(BadInput):
            return fits(part, schema) and bool(Policy(part))
        return False

    sound, schema = Json(), policy_schema()
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if isinstance(value, dict) and is_valid({key: {}}):
            sound[key] = {name: member for name, member in value.items() if is_valid({key: {name: member}})}
        elif isinstance(value, list) and key != "hosts" and is_valid({key: []}):
            sound[key] = [entry for entry in value if is_valid({key: [entry]})]
        elif is_valid({key: value}):
            sound[key] = value
        elif key == "hosts":
            return {}  # The file may be meant for other hosts.
    return sound


def policy_files() -> list[str]:
    """The cluster's policy counts only where the host has none, and so can never loosen the host's."""
    return hosts_policy_files() or cluster_policy_files()


def cluster_policy_files() -> list[str]:
    path = f"{os.path.dirname(sys.executable)}/{CLUSTER_POLICY}"
    return [path] if getattr(sys, "frozen", False) and exists(path) else []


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
    patterns = settings.get("hosts") if isinstance(settings, dict) else None
    if not (patterns and isinstance(patterns, list) and all(isinstance(each, str) for each in patterns)):
        return True
    from devhook.formats.hostlist import has_name

    name = os.uname().nodename.lower()
    return any(
        has_name(pattern.lower(), each) for pattern in patterns for each in (name, name.partition(".")[0])
    )


def dotted(settings: Json) -> Json:
    tables = ((key, value) for key, value in settings.items() if isinstance(value, dict))
    plain = {key: value for key, value in settings.items() if not isinstance(value, dict) and key != "hosts"}
    return plain | {f"{table}.{key}": value for table, members in tables for key, value in members.items()}


def read_settings(path: str) -> Json:
    return read_json(path) if path.endswith(f"/{CLUSTER_POLICY}") else parse_toml(read_document(path), path)


def _layout() -> Json:
    """Returns every key that has a default: a Setting, or a table of them."""
    return {
        **_TOP,
        **{family.name: family.settings for family in FAMILIES if family.settings},
        "defaults": dict.fromkeys(variables(), Setting("")),
        "expect": {key: Setting(0) for family in FAMILIES for key in family.expect},
    }


def _with_defaults(written: Json, layout: Json) -> Json:
    return {
        key: written.get(key, rule.default)
        if isinstance(rule, Setting)
        else _with_defaults(written.get(key, {}), rule)
        for key, rule in layout.items()
    }


def policy_schema() -> Json:
    def schema(rule: Setting | Json) -> Json:
        if not isinstance(rule, Setting):
            return record({key: schema(member) for key, member in rule.items()}, closed=True)
        plain: Json = {bool: FLAG, int: COUNT, str: TEXT, list: array(TEXT)}[type(rule.default)]  # type: ignore[assignment]
        return {**(one_of(*rule.choices) if rule.choices else plain), "default": rule.default}

    top, level = schema(_layout()), one_of(IGNORE, WARN, REFUSE)
    top["properties"]["checks"] = record(
        {check.id: level for check in all_checks() if check.adjustable}, closed=True
    )
    for table, key in MOVED_LEVELS:
        top["properties"][table]["properties"][key] = {**level, "deprecated": True}
    return published("devhook policy", top)


def _denied_key(selector: str, name: str) -> str:
    """An entry that could never match would deny nothing, silently, so it is an error."""
    key = str(key_of(selector.strip()))
    counted = len(key) < 12 and key.replace("-", "").replace(":", "").isdigit()
    if counted or key.lower() in ("", "all", "none", "void", "auto") or any(mark in key for mark in ", ^*"):
        raise BadInput(f"{name}: deny: {selector!r} is not one device's BDF, name or UUID")
    return key
