"""SELinux with a stand-in policy. A policy cannot be unloaded, but this one binds only what has a label."""

import os
import tempfile
from functools import cache
from pathlib import Path

from ..lab.tools import run

SELINUXFS = Path("/sys/fs/selinux")
SOURCE = Path(__file__).parents[1] / "lab/standin_policy.cil"


@cache
def load_policy() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run("secilc", "--output=policy", "--filecontext=file_contexts", SOURCE, cwd=Path(folder))
        # The kernel takes a policy only in a single write.
        with (SELINUXFS / "load").open("wb", buffering=0) as load:
            load.write(Path(folder, "policy").read_bytes())


def set_enforcing(on: bool) -> None:
    (SELINUXFS / "enforce").write_text(str(int(on)))


def set_boolean(name: str, on: bool) -> None:
    (SELINUXFS / "booleans" / name).write_text(str(int(on)))
    (SELINUXFS / "commit_pending_bools").write_text("1")


def set_type(path: Path, name: str) -> None:
    os.setxattr(path, "security.selinux", f"system_u:object_r:{name}:s0".encode())


def confine(bundle, domain: str = "container_t"):
    """Label a container as an engine does."""
    bundle.process["selinuxLabel"] = f"system_u:system_r:{domain}:s0:c1,c2"
    bundle.linux["mountLabel"] = "system_u:object_r:container_file_t:s0:c1,c2"
    return bundle
