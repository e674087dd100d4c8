"""Counts the verdicts, by route and by feature."""

from collections import Counter, defaultdict

from .features import FEATURES
from .judge import FAILURES, REFUSED, WARNED, WHOLE

COLUMNS = ("starts", WHOLE, WARNED, REFUSED, *FAILURES, "departures")


class Tally:
    def __init__(self):
        self.routes, self.total = defaultdict(Counter), Counter()
        # A feature that never occurs has its row too.
        self.features = {name: Counter() for name in FEATURES}

    def add(self, result):
        route = self.routes[f"{result.route}, cgroup v{result.cgroup_version}"]
        for counts in (route, self.total, *(self.features[name] for name in result.features)):
            counts.update({"starts": 1, result.verdict: 1, "departures": int(result.departed)})

    def __str__(self):
        routes = [*sorted(self.routes.items()), ("total", self.total)]
        return "\n".join([*table("route", routes), "", *table("feature", self.features.items())])


def table(title, rows):
    yield f"{title:20}" + "  ".join(COLUMNS)
    for name, counts in rows:
        yield f"{name:20}" + "  ".join(f"{counts[key]:{len(key)}}" for key in COLUMNS)
