"""One start: its host, faults, policy, request and route, all from the seed and its number."""

import json
import random

from tests.support.machine import USER

from .families import FAMILIES
from .faults import add_random_faults
from .hosts import RandomHost
from .requests import random_selections

STARTS_PER_HOST = 25
ROUTES = ("runc", "crun", "wrapper", "enroot")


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
        self.selections, self.env = random_selections(rng, FAMILIES, self.devices), {}
        for selection in self.selections:
            self.env[selection.variable] = rng.choice(",,, ").join(selection.words)
            self.env |= selection.family.random_variables(rng)

    def choose_route(self, rng, crun_works):
        self.route = rng.choice([route for route in ROUTES if crun_works or route != "crun"])
        self.runtime = self.route
        if self.route == "wrapper":
            self.runtime = rng.choice(("runc", "crun")) if crun_works else "runc"
        enroot = self.route == "enroot"
        self.uid = USER if enroot or rng.random() < 0.15 else 0
        self.shares_dev = enroot and rng.random() < 0.5
        self.remap_root = enroot and rng.random() < 0.5

    def choose_policy(self, rng):
        self.deny = []
        if rng.random() < 0.25:
            self.deny = [rng.choice(rng.choice(self.devices).selectors) for _ in range(rng.choice((1, 1, 2)))]
        self.policy = {family.name: family.random_settings(rng) for family in FAMILIES}
        self.policy["expect"] = {
            key: max(0, family.found(variable, self.host.of(family)) + rng.choice((-1, 0, 0, 1)))
            for family in FAMILIES
            for variable, key in family.variables
            if key and rng.random() < 0.15
        }

    def policy_text(self):
        lines = [f"deny = {json.dumps(self.deny)}"] if self.deny else []
        for table, settings in self.policy.items():
            lines += [f"[{table}]"] * bool(settings)
            lines += [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        return "".join(f"{line}\n" for line in lines)

    def can_open(self, node):
        return self.uid == 0 or self.host.tree[node].mode & 0o006 == 0o006

    def describe(self):
        flags = [flag for flag in ("shares_dev", "remap_root") if getattr(self, flag)]
        return [
            f"route: {self.route} ({', '.join([self.runtime, f'uid {self.uid}', *flags])})",
            f"host: {self.host.devices}",
            *(f"fault: {fault}" for fault in self.faults),
            f"policy: {'; '.join(self.policy_text().splitlines())}",
            f"request: {' '.join(f'{name}={value!r}' for name, value in self.env.items())}",
        ]
