"""One start: its host, faults, policy, request and route, all from the seed and its number."""

import json
import random

from tests.support.machine import USER

from .cdi_specs import requested
from .devices import with_instances
from .families import FAMILIES, is_only_read
from .faults import add_random_faults
from .hosts import RandomHost
from .pods import ALLOW_NAMESPACES, allocate, random_pod
from .requests import VARIABLE, random_cdi_selections, random_defaults, random_selections
from .steps import random_step

STARTS_PER_HOST = 25
ROUTES = {"runc": 4, "crun": 4, "wrapper": 4, "cdi": 3, "enroot": 6}


def host_for(seed, number):
    return RandomHost(random.Random(f"{seed} host {number // STARTS_PER_HOST}"))


class Case:
    def __init__(self, seed, number, host, crun_works):
        rng = random.Random(f"{seed} start {number}")
        self.host, self.tree, self.devices = host, dict(host.tree), list(host.devices)
        self.choose_route(rng, crun_works)
        self.faults, self.failing_listing, self.departure = [], None, None
        add_random_faults(rng, self)
        self.choose_policy(rng)
        self.choose_request(rng)
        if self.pod:
            allocate(rng, self)

    def choose_route(self, rng, crun_works):
        routes = {route: weight for route, weight in ROUTES.items() if crun_works or route != "crun"}
        (self.route,) = rng.choices(list(routes), routes.values())
        self.runtime = self.route
        if self.route in ("wrapper", "cdi"):
            self.runtime = rng.choice(("runc", "crun")) if crun_works else "runc"
        # Otherwise CDI's specs were written before any fault, and under no policy.
        self.has_fresh_specs = self.route == "cdi" and rng.random() < 0.35
        enroot = self.route == "enroot"
        self.uid = USER if enroot or rng.random() < 0.15 else 0
        self.pod = random_pod(rng) if self.route not in ("enroot", "cdi") and rng.random() < 0.3 else None
        self.step = random_step(rng, self.host) if enroot and rng.random() < 0.6 else None
        self.outside = self.step.outside() if self.step else []
        self.shares_dev = enroot and rng.random() < 0.5
        self.remap_root = enroot and not self.step and rng.random() < 0.5

    def choose_policy(self, rng):
        self.enforce, self.deny = rng.random() < 0.85, []
        if rng.random() < 0.25:
            for device in rng.choices(with_instances(self.devices), k=rng.choice((1, 1, 2))):
                self.deny.append(rng.choice(device.selectors))
        self.policy = {family.name: family.random_settings(rng) for family in FAMILIES}
        self.policy["expect"] = {
            key: max(0, family.found(variable, self.host.of(family)) + rng.choice((-1, 0, 0, 1)))
            for family in FAMILIES
            for variable, key in family.variables
            if key and rng.random() < 0.15
        }
        if self.pod and self.pod.hides_sysfs:
            self.policy["kubernetes"] = {"hide_sysfs": True}
        self.defaults = random_defaults(rng, self) if rng.random() < 0.2 else []
        self.policy["defaults"] = {default.variable: ",".join(default.words) for default in self.defaults}

    def choose_request(self, rng):
        sets_nothing = (self.defaults or self.pod) and rng.random() < 0.25
        self.selections, self.env = [] if sets_nothing else random_selections(rng, self), {}
        if self.route == "cdi":
            by_variable = [selection for selection in self.selections if not selection.family.has_cdi_kind]
            self.selections = by_variable + random_cdi_selections(rng, self)
        for selection in self.selections:
            if selection.source == VARIABLE:
                self.env[selection.variable] = rng.choice(",,, ").join(selection.words)
                self.env |= selection.family.random_variables(rng)
        # The adapters that the job's own libraries are told to use.
        self.preferred = []
        for family in (selection.family for selection in self.selections if selection.auto):
            if (own := self.host.of(family)) and rng.random() < 0.25:
                self.preferred += (preferred := rng.sample(own, rng.randint(1, len(own))))
                self.env |= family.variables_preferring(preferred)
        # CDI's own hooks need no other.
        self.has_hook = self.route != "cdi" or bool(self.env or self.defaults) or rng.random() < 0.5

    def policy_text(self):
        lines = [f"deny = {json.dumps(self.deny)}"] if self.deny else []
        lines += ["enforce = false"] * (not self.enforce)
        if self.pod and self.pod.policy_has_list:
            lines.append(f"allow_namespaces = {json.dumps(ALLOW_NAMESPACES)}")
        for table, settings in self.policy.items():
            lines += [f"[{table}]"] * bool(settings)
            lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        return "".join(f"{line}\n" for line in lines)

    def denies(self, device):
        return any(word in self.deny for word in (*device.selectors, *device.card.selectors))

    def devices_of(self, family):
        return [device for device in self.devices if device.family is family]

    def can_open(self, node):
        wanted = 0o004 if is_only_read(node) else 0o006
        return self.uid == 0 or self.host.tree[node].mode & wanted == wanted

    def describe(self):
        flags = [flag for flag in ("shares_dev", "remap_root", "has_fresh_specs") if getattr(self, flag)]
        flags += ["no hook but CDI's"] * (not self.has_hook)
        asked = [f"{name}={value!r}" for name, value in self.env.items()]
        asked += [f"--device {name}" for name in requested(self)]
        return [
            f"route: {self.route} ({', '.join([self.runtime, f'uid {self.uid}', *flags])})",
            *([f"pod: {self.pod}"] if self.pod else []),
            *([f"step: {self.step}"] if self.step else []),
            f"host: {with_instances(self.host.devices)}",
            *(f"fault: {fault}" for fault in self.faults),
            f"policy: {'; '.join(self.policy_text().splitlines())}",
            f"request: {' '.join(asked)}",
        ]
