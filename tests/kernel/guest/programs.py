"""What rdma-core's own programs make of a container's devices."""

import re
from typing import NamedTuple

PROGRAMS = ("ibv_devinfo", "ibv_rc_pingpong", "rping")

# A client is retried for as long as its server lives, since nothing in the image can tell when it listens.
_FUNCTIONS = """
report() { name=$1; shift; "$@" >/tmp/output 2>&1; echo "== $name $?"; cat /tmp/output; }
converse() {
    busybox timeout $patience $1 &
    server=$!
    until busybox timeout $patience $2 >/tmp/client 2>&1; do
        kill -0 $server 2>/dev/null || break
        sleep 0.3
    done
    cat /tmp/client
    wait $server
}
"""


class Outcome(NamedTuple):
    status: int
    output: str


class Observation(NamedTuple):
    devinfo: Outcome
    pingpong: Outcome
    rping: Outcome

    @property
    def listed(self) -> list[str]:
        return re.findall(r"hca_id:\s+(\S+)", self.devinfo.output)

    def failures(self, *granted: str) -> set[str]:
        """The programs that fail, or that succeed without showing just these devices at work."""
        active = self.devinfo.output.count("PORT_ACTIVE")
        convincing = (
            sorted(self.listed) == sorted(granted) and active == len(granted),
            "3 iters" in self.pingpong.output,
            "ping data" in self.rping.output,
        )
        verdicts = zip(PROGRAMS, self, convincing, strict=True)
        return {name for name, outcome, convinces in verdicts if outcome.status or not convinces}


def pingpong_script(gid_index: int, buffer_size: int = 4096, patience: int = 60) -> str:
    pingpong = f"ibv_rc_pingpong -g {gid_index} -s {buffer_size} -n 3 -e"
    return f"""{_FUNCTIONS}
        patience={patience}
        report pingpong converse "{pingpong}" "{pingpong} 127.0.0.1"
    """


def observe(bundle, rxe, buffer_size: int = 4096, patience: int = 60) -> Observation:
    """Run the programs in one container. As in most jobs, none is told which device to use.

    One that has not ended after `patience` seconds has failed.
    """
    rping = f"rping -a {rxe.address} -C 1 -v"
    done = bundle.run(f"""{pingpong_script(rxe.gid_index, buffer_size, patience)}
        report devinfo ibv_devinfo
        report rping converse "{rping} -s" "{rping} -c"
    """)
    # Shown with a failure.
    print(done.stdout, done.stderr)
    assert done.returncode == 0, done
    sections = re.findall(r"^== (\w+) (\d+)\n(.*?)(?=^== |\Z)", done.stdout, re.MULTILINE | re.DOTALL)
    return Observation(**{name: Outcome(int(status), output) for name, status, output in sections})
