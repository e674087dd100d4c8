"""What later output may change: it may add to the release's and reword it, and may take nothing away."""

import json

PROSE = {"subject", "problem", "remedy", "finding", "message", "warnings", "notes"}
OF_ONE_RUN = {"id", "pid", "time", "cgroup", "container_id"}
# One more of these would be a different grant, not an addition.
EXACT_LISTS = {"devices", "nodes", "usable", "containers"}


def losses(old, new, place=""):
    """Each way in which `new` falls short of `old`."""
    key = place.rpartition(".")[2]
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}.{name} is gone" for name in old if name not in new]
        return gone + [
            loss for name in old if name in new for loss in losses(old[name], new[name], f"{place}.{name}")
        ]
    if isinstance(old, list) and isinstance(new, list):
        if key in EXACT_LISTS and len(old) != len(new):
            return [f"{place} has {len(new)} members, and had {len(old)}"]
        return [loss for member in old for loss in _nearest(member, new, place)]
    same = type(old) is type(new) if key in PROSE | OF_ONE_RUN else old == new
    return [] if same else [f"{place} is {new!r}, and was {old!r}"]


def _nearest(member, candidates, place):
    each = (losses(member, candidate, place) for candidate in candidates)
    return min(each, key=len, default=[f"{place} has lost {member!r}"])


def answer(machine, *arguments):
    """A command's exit status and JSON."""
    done = machine.devhook(*arguments, "--json")
    assert done.stdout and "Traceback" not in done.stderr, done.stderr
    return {"status": done.returncode, "output": json.loads(done.stdout)}
