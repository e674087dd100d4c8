"""Folders that are built once and kept between test runs."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """Return the folder for `key`, calling `build` to fill it if there is none yet."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "devhook-guest"
    cache.mkdir(parents=True, exist_ok=True)
    entry = cache / key
    with open(cache / f"{key}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            # An interrupted build must not pass for a finished one.
            draft = cache / f"{key}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            build(draft)
            draft.rename(entry)
    return entry
