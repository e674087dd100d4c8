"""Where each user's records are kept."""

import os
import stat
from functools import cache

from devhook.linux import process
from devhook.linux.temporaries import sweep

FORMAT = 1
ROOT_STORE = "/run/devhook"
# There in root's store once an agent has connected.
AGENTS = "agents"
# What root will read of one user's records of one kind.
MAX_FILES = 8192
SHARED_STORE = "/run/devhook-users"
# What comes before and after a user's uid. The packages and `install` make the first, and the last is for
# batch jobs, which have no login session.
USER_STORES = ((f"{SHARED_STORE}/", ""), ("/run/user/", "/devhook"), ("/tmp/devhook-", ""))


def stores_of(uid: int) -> list[str]:
    return [ROOT_STORE] if uid == 0 else [f"{before}{uid}{after}" for before, after in USER_STORES]


def own_directory(kind: str) -> str:
    """Made if need be, and checked to be ours alone. The whole store is rid of half-written records."""
    for store in stores_of(process.real_uid()):
        try:
            for path in (store, f"{store}/{kind}"):
                try:
                    os.mkdir(path, 0o700)
                except FileExistsError:
                    found = os.lstat(path)
                    if (
                        not stat.S_ISDIR(found.st_mode)
                        or found.st_uid != os.geteuid()
                        or found.st_mode & 0o022
                    ):
                        raise
            _sweep_once(store)
            return path
        except OSError:
            continue
    raise OSError(0, "there is no directory for records")


@cache
def _sweep_once(store: str) -> None:
    for kind in os.listdir(store):
        sweep(f"{store}/{kind}")
