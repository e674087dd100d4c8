"""The command line."""

import argparse
import math
import os
import signal
import sys

from devhook import __version__
from devhook.errors import BAD_INPUT, BadInput, explain, printable
from devhook.install import ENGINES
from devhook.samples import SAMPLES

SCHEMAS = (
    *("state", "config", "policy", "snapshot", "grant"),
    *("list", "plan", "check", "test", "doctor", "why", "ps", "metrics", "cdi", "install", "compare"),
)


class _Formatter(argparse.HelpFormatter):
    """argparse makes one for each option, and would load shutil to ask for the terminal's width."""

    def __init__(self, prog: str) -> None:
        columns = os.get_terminal_size(1).columns if os.isatty(1) else 0
        super().__init__(prog, width=(columns or 80) - 2)


def build_parser(only: str = "") -> argparse.ArgumentParser:
    """Returns a parser for just one command, which is quicker to make, or for all if `only` names none."""
    parser = argparse.ArgumentParser(
        prog="devhook",
        formatter_class=_Formatter,
        description="Gives a container all of its RDMA, GPU and vGPU devices, or refuses to start it.",
        epilog="Exit status: 0 done, 1 refused or unhealthy, 2 bad usage or unreadable input.",
    )
    parser.add_argument("--version", action="version", version=f"devhook {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, action: str, text: str, json: bool = True, host: bool = True
    ) -> argparse.ArgumentParser | None:
        if only not in ("", name):
            return None
        sub = commands.add_parser(
            name, help=text, description=f"{text[0].upper()}{text[1:]}.", formatter_class=_Formatter
        )
        sub.set_defaults(action=action)
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        if host:
            samples = ", ".join(SAMPLES)
            sub.add_argument(
                "--host", metavar="SNAPSHOT", help=f"read a snapshot file, or a sample: {samples}"
            )
            sub.add_argument("--policy", metavar="FILE", help="use this policy file")
        return sub

    if sub := command("list", "listing.run", "show devices, their nodes and faults"):
        sub.add_argument("--tree", action="store_true", help="show them in the PCI tree")

    if sub := command("plan", "plan.run", "show what a request would get"):
        sub.add_argument("variables", nargs="+", metavar="VAR=VALUE")
        sub.add_argument("--user", metavar="UID[:GID]", help="plan for this container user")
        sub.add_argument("--namespace", metavar="NS", help="plan for an unprivileged pod in this namespace")
        sub.add_argument("--rootfs", metavar="IMAGE", help="check this directory, .sqsh or .sif too")

    if sub := command("doctor", "doctor.run", "check that this node is healthy and the hook is wired in"):
        sub.add_argument(
            "--quiet", action="store_true", help="print nothing, or one line fit for a drain reason"
        )
        sub.add_argument(
            "--engine",
            action="append",
            choices=(*ENGINES, "slurm", "none"),
            help="check only this engine's wiring",
        )

    if sub := command("check", "check.run", "in a container, compare what shows with what can be opened"):
        sub.add_argument("--pid", type=int, help="check this process's container, from the host")

    if sub := command("test", "test.run", "use each device through the libraries that are here", host=False):
        sub.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for each device (default 60)")
        sub.set_defaults(host=None, policy=None)

    if sub := command("why", "why.run", "show a container's recorded refusal or warnings", host=False):
        sub.add_argument(
            "id",
            nargs="?",
            default="",
            metavar="ID",
            help="a container's name, id or id's start, a Slurm job, or NAMESPACE/POD (default: the last)",
        )

    command("ps", "ps.run", "show containers and their devices", host=False)

    if sub := command("metrics", "metrics.run", "print device and GPU metrics for Prometheus"):
        output = sub.add_mutually_exclusive_group()
        output.add_argument("--textfile", metavar="FILE", help="write a node_exporter textfile")
        output.add_argument(
            "--listen", metavar="[HOST:]PORT", nargs="?", const="9479", help="serve (default 127.0.0.1:9479)"
        )
        sub.add_argument(
            "--idle-watts", type=_watts, metavar="W", help="each GPU's idle power (default: the lowest seen)"
        )

    if sub := command("monitor", "monitor.run", "watch the devices, as root", json=False, host=False):
        mode = sub.add_mutually_exclusive_group()
        mode.add_argument("--once", action="store_true", help="look once, save the result, and end")
        mode.add_argument("--forget", metavar="DEVICE", help="drop what is remembered of a device, or of all")

    if sub := command("compare", "compare.run", "find the nodes that differ from their kind"):
        sub.add_argument(
            "files", nargs="*", metavar="FILE", help="the nodes' lines (default: standard input)"
        )
        mode = sub.add_mutually_exclusive_group()
        mode.add_argument("--emit", action="store_true", help="print this node's line")
        mode.add_argument("--expect", action="store_true", help="print a policy.d file for each kind of node")

    command("snapshot", "snapshot.run", "print a scrubbed capture of this host, for --host")

    if sub := command("cdi", "cdi.run", "write CDI specs, for the devices whose vendors write none"):
        sub.add_argument("--output", metavar="DIR", required=True, help="such as /var/run/cdi")
        sub.add_argument("--watch", action="store_true", help="keep them fresh")

    if install := command("install", "install.run_install", "wire the hook into an engine", host=False):
        install.add_argument(
            "engine", choices=ENGINES, nargs="?", help="without one, renew all that is installed"
        )
    if uninstall := command("uninstall", "install.run_uninstall", "undo what install did", host=False):
        uninstall.add_argument("engine", choices=ENGINES)
    for sub in filter(None, (install, uninstall)):
        sub.add_argument("--dry-run", action="store_true", help="only say what would change")
        sub.add_argument("--prefix", metavar="DIR", help="write under DIR and /etc, and nothing under /usr")

    if sub := command(
        "slurm", "slurm.run", "drain a Slurm node that has a faulty device", json=False, host=False
    ):
        sub.add_argument(
            "role",
            choices=("prolog", "health", "uses"),
            help="as slurm.conf's Prolog or HealthCheckProgram; or list the settings that call devhook",
        )
        sub.add_argument("--expect", action="store_true", help="drain for a shortfall against [expect] too")
        sub.add_argument(
            "--no-drain", action="store_true", help="only print the reason and exit 1, as for NHC"
        )

    if sub := command(
        "agent", "agent.run", "check a Kubernetes node's pods, as an NRI plugin", json=False, host=False
    ):
        sub.add_argument(
            "--socket", metavar="PATH", default="/var/run/nri/nri.sock", help="the runtime's, for NRI"
        )
        sub.add_argument(
            "--node", metavar="NAME", help="this node's name in the cluster (default: the host's)"
        )
        sub.add_argument(
            "--listen", metavar="[HOST:]PORT", default="9479", help="for metrics (default 127.0.0.1:9479)"
        )
        chart = sub.add_argument_group("for the Helm chart")
        chart.add_argument(
            "--copy-to", metavar="DIR", help="copy this build to DIR on the host, and run there"
        )
        chart.add_argument(
            "--cluster-policy", metavar="JSON", default="{}", help="for a host that has no policy"
        )
        chart.add_argument("--pools", metavar="JSON", default="{}", help="more policy, for nodes by label")
        chart.add_argument(
            "--taint", metavar="MAX", type=int, help="taint this node if faulty, and MAX in all"
        )
        chart.add_argument("--daemon-set", metavar="NS/NAME", help="remove the copy when this is deleted")
        chart.add_argument(
            "--retire", action="store_true", help="only delete the DaemonSet, and wait for that"
        )
        chart.add_argument("--credentials", metavar="DIR", help=argparse.SUPPRESS)

    if sub := command("schema", "schema.run", "print a JSON Schema", json=False, host=False):
        sub.add_argument("name", choices=SCHEMAS, metavar="NAME", help=f"one of {', '.join(SCHEMAS)}")

    if sub := command("prestart", "hooks.run_prestart", "run as the OCI hook"):
        sub.add_argument(
            "--state", metavar="FILE", default="-", help="the OCI state (default: standard input)"
        )
        sub.add_argument(
            "--dry-run", action="store_true", help="print the plan; needs no root and no live pid"
        )
        sub.add_argument("--cdi", metavar="CLASS=NAME", default="", help="only verify this CDI device")
        sub.add_argument("--debug", action="store_true", help="log each step")

    if sub := command("enroot", "hooks.run_enroot", "run as the enroot hook", json=False, host=False):
        sub.add_argument("--debug", action="store_true", help="log each step")
    return parser if commands.choices else build_parser()


def _watts(text: str) -> float:
    try:
        if math.isfinite(watts := float(text)) and watts >= 0:
            return watts
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a power in watts")


def _seconds(text: str) -> int:
    if text.isascii() and text.isdecimal() and len(text) < 6 and int(text):
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, from 1")


def run(arguments: list[str]) -> int:
    options = build_parser(*arguments[:1]).parse_args(arguments or ["--help"])
    try:
        # Each command loads only its own code.
        module, _, function = options.action.partition(".")
        status: int = getattr(__import__(f"devhook.cli.{module}", fromlist=[function]), function)(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except (BadInput, OSError) as error:
        print(
            f"devhook: {printable(explain(error) if isinstance(error, OSError) else str(error))}",
            file=sys.stderr,
        )
        return BAD_INPUT
