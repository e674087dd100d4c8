"""`check`."""

import os
from argparse import Namespace

from devhook.cli.common import open_host, print_json, print_problems
from devhook.errors import DONE, REFUSED, BadInput, Problem, printable
from devhook.host import Host
from devhook.linux import process
from devhook.linux.cgroup import Cgroup
from devhook.linux.child import run_in_child
from devhook.linux.syscalls import CAP_DAC_OVERRIDE
from devhook.truth import compare

_TIME_LIMIT = 20


def run(options: Namespace) -> int:
    if options.pid is not None and options.host is not None:
        raise BadInput("--pid looks at a live container, and so does not go with --host")
    usable, problems = compare(open_host(options)) if options.pid is None else _compare_as(options.pid)
    if options.json:
        print_json({"usable": usable, "problems": [problem.as_json() for problem in problems]})
    elif problems:
        print("What shows and what can be opened do not match:")
        print_problems(problems)
    else:
        print(
            printable(
                f"Every device that shows is usable: {' '.join(usable)}" if usable else "No device shows."
            )
        )
    return REFUSED if problems else DONE


def _compare_as(pid: int) -> tuple[list[str], list[Problem]]:
    status = process.status(pid)
    if not process.start_time(pid):
        raise BadInput(f"--pid {pid}: no such process")
    same_users = process.shares_namespace(pid, "user")
    uids, gids = (process.IDENTITY if same_users else process.id_map(pid, kind) for kind in ("uid", "gid"))
    overrides_modes = bool(int(status["CapEff"][0], 16) >> CAP_DAC_OVERRIDE & 1)
    uid, gid = process.to_inside(uids, int(status["Uid"][1])), process.to_inside(gids, int(status["Gid"][1]))

    def inside() -> tuple[list[str], list[tuple[str, str, str]]]:
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
        Cgroup(pid).join()
        if process.is_host_root():
            # Set from outside, where all of them have a number.
            os.setgroups([int(group) for group in status["Groups"]])
        process.enter(pid, "user")
        user = process.Credentials(uid, gid, None, overrides_modes)
        user.assume(root)
        usable, problems = compare(Host())
        return usable, [(problem.subject, problem.text, problem.remedy) for problem in problems]

    usable, problems = run_in_child(inside, _TIME_LIMIT)
    return usable, [Problem(*fields) for fields in problems]
