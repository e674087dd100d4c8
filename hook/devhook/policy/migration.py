"""Policy files that an earlier release read, and that this one would not read as they are."""

from contextlib import suppress

from devhook.linux.files import read_bytes
from devhook.model import Json

# By its table and key, the check whose level each of these set before there was a [checks] table.
MOVED_LEVELS = {("rdma", "port_down"): "port-down", ("rdma", "low_memlock"): "memlock"}


def moved_levels(settings: Json) -> dict[str, str]:
    return {check: settings[t][key] for (t, key), check in MOVED_LEVELS.items() if key in settings.get(t, {})}


def as_utf_8(path: str) -> str | None:
    """Returns the text of a file in UTF-16, for `install` to save again. The guards read only UTF-8."""
    with suppress(OSError, UnicodeDecodeError):
        if (data := read_bytes(path))[:2] in (b"\xff\xfe", b"\xfe\xff"):
            return data.decode("utf-16")
    return None
