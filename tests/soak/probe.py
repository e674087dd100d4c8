"""What a container sees of its devices, found by one shell that never forks."""

from dataclasses import dataclass, field

from .families import CAPABILITY_NODES, FAMILIES

NODES = " ".join(pattern for family in FAMILIES for pattern in family.node_patterns)
ENTRIES = " ".join(f"{family.class_directory}/*" for family in FAMILIES if family.class_directory)
SCRIPT = f"""
exec 2>&1
echo started
for entry in {ENTRIES}; do [ -e "$entry" ] && echo "shows $entry"; done
for node in {NODES}; do
    [ -e "$node" ] && [ ! -d "$node" ] && [ ! -L "$node" ] || continue
    set -- "$@" "$node"
    echo -n "open $node "
    case $node in {CAPABILITY_NODES}*) true <"$node" ;; *) true <>"$node" ;; esac && echo
done
exec stat -c 'stat %n %t %T %F' / "$@"
"""


@dataclass
class Sight:
    started: bool = False
    shown: set = field(default_factory=set)
    # By path: why each node does not open, or "" if it does.
    nodes: dict = field(default_factory=dict)
    # By path: each character device's major and minor.
    numbers: dict = field(default_factory=dict)


def read_sight(output):
    sight = Sight()
    for line in output.splitlines():
        kind, path, rest = [*line.split(" ", 2), "", ""][:3]
        if kind == "started":
            sight.started = True
        elif kind == "shows":
            sight.shown.add(path)
        elif kind == "open":
            # No driver is behind a simulated node, so getting this far is what opening means.
            sight.nodes[path] = "" if "No such device" in rest else rest
        elif kind == "stat" and rest.endswith("character special file"):
            sight.numbers[path] = tuple(int(number, 16) for number in rest.split()[:2])
    return sight
