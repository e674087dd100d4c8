"""Xids: the errors that the driver writes to the kernel's log."""

from collections.abc import Mapping, Sequence

from devhook.host import Host
from devhook.model import Json
from devhook.model.selection import normal_bdf

# Those that no job can cause. The others, such as 13, 31, 43, 45, 68 and 109, are a job's own or harmless,
# and where one of them does need a reset, the driver says so with 154.
FATAL = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    62: "its micro-controller halted",
    64: "it could not remap a bad row",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its GSP did not answer",
    120: "a GSP error",
    140: "an unrecovered ECC error",
    143: "it failed to initialise",
    154: "the driver asks for its recovery",
    158: "a fatal timeout",
}
WORRYING = {
    38: "a firmware error",
    54: "its auxiliary power is not connected",
    61: "a warning from its micro-controller",
    63: "it has had to remap a bad row",
    92: "a high rate of single-bit ECC errors",
    94: "a contained memory error",
}
_RECOVERY = 154
# Each is matched at a line's start, since the rest can have a process's name, which a user chooses.
_LINE = (
    r"NVRM: Xid \((?:PCI:)?(?P<card>[0-9a-fA-F:]{5,16})(?:\.0)?(?: GPU-[A-Z]+:\w+)*\): "
    rf"(?P<xid>{'|'.join(map(str, FATAL | WORRYING))}),"
    r"|nvidia-nvswitch\d+: SXid \(PCI:[0-9a-fA-F:.]+\): (?P<sxid>\d{1,6}), Fatal,"
)


def with_new_xids(host: Host, gpus: Sequence[str], kept: Mapping[str, Json]) -> dict[str, Json]:
    """Returns what is kept of each GPU, with its gravest `xid` and when that came. "" has the switches'."""
    after = {key: dict(kept.get(key, {})) for key in ("", *gpus)}
    read_up_to = after[""].get("stamp", -1)
    for stamp, when, line in host.kernel_log(_LINE):
        if stamp <= read_up_to:
            continue
        after[""]["stamp"] = stamp
        key = "" if line["sxid"] else normal_bdf(f"{line['card']}.0") or "?"
        own, number = after.get(key, {}), int(line["sxid"] or line["xid"])
        if number == _RECOVERY and line.string.endswith("to 0x0 (None)"):
            own.pop("xid", None)
        elif (number in FATAL and number != _RECOVERY) or own.get("xid") not in FATAL:
            own |= {"xid": number, "when": when}
        elif number == _RECOVERY:
            own["when"] = when
    return after
