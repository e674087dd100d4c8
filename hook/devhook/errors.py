"""Judged findings, and the two ways in which devhook says no."""

import errno
from collections.abc import Sequence
from typing import NamedTuple

DONE, REFUSED, BAD_INPUT = 0, 1, 2

# Whose fault a finding is.
NODE, IMAGE, REQUEST = "node", "image", "request"
# What the verdict makes of a finding. A note shows in a printed plan, and nowhere at a start.
IGNORE, NOTE, WARN, REFUSE = "ignore", "note", "warn", "refuse"


class BadInput(Exception):
    """Input that cannot be read. The message names the file and the cause."""


class Problem(NamedTuple):
    """A finding that the verdict has judged, as people, records and JSON get it."""

    subject: str
    text: str
    remedy: str
    check: str = "device-node"
    fault: str = NODE
    level: str = REFUSE
    # As in its finding.
    cause: str = ""
    device: str = ""
    # As in its check.
    drains: bool = False

    def as_json(self) -> dict[str, str]:
        said = {"subject": self.subject, "problem": self.text, "remedy": self.remedy}
        return {**said, "check": self.check, "fault": self.fault}

    def lines(self) -> list[str]:
        remedy = [printable(f"    try: {self.remedy}")] if self.remedy else []
        return [printable(f"  {self.subject}: {self.text}"), *remedy]

    def sentence(self) -> str:
        remedy = f"; try: {self.remedy}" if self.remedy else ""
        return f"{self.subject}: {self.text}{remedy} [{self.check}]"


class Refusal(Exception):
    def __init__(self, summary: str, problems: Sequence[Problem]) -> None:
        super().__init__(summary)
        self.summary = summary
        self.problems = problems


def printable(text: str) -> str:
    """Escape control characters, so that a container's text cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    # A byte that is no text is shown as that byte.
    return "".join(c if c.isprintable() else ascii(c)[1:-1].replace("\\udc", "\\x") for c in text)


def shorten(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def explain(error: OSError) -> str:
    cause = error.strerror or str(error)
    return f"{error.filename}: {cause}" if error.filename else cause


def unexpected(error: Exception) -> str:
    """Describes a fault in devhook itself."""
    return f"unexpected error: {type(error).__name__}: {error}"


def cannot_read(error: OSError) -> str:
    code = errno.errorcode.get(error.errno or 0)
    return f"cannot read {explain(error)}" + (f" ({code})" if code else "")
