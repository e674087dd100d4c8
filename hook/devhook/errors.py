"""The two ways in which devhook says no."""

from __future__ import annotations

import errno

DONE, REFUSED, BAD_INPUT = 0, 1, 2


class BadInput(Exception):
    """Input that cannot be read. The message names the file and the cause."""


class Problem:
    """One reason to refuse: what it is about, what is wrong, and what to do."""

    def __init__(self, subject: str, text: str, remedy: str) -> None:
        self.subject = subject
        self.text = text
        self.remedy = remedy

    def as_json(self) -> dict[str, str]:
        return {"subject": self.subject, "problem": self.text, "remedy": self.remedy}

    def lines(self) -> list[str]:
        return [printable(f"  {self.subject}: {self.text}"), printable(f"    try: {self.remedy}")]


class Refusal(Exception):
    def __init__(self, summary: str, problems: list[Problem]) -> None:
        super().__init__(summary)
        self.summary = summary
        self.problems = problems


def printable(text: str) -> str:
    """Escape control characters, so that a container's text cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, limit: int = 120) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def explain(error: OSError) -> str:
    cause = error.strerror or str(error)
    return f"{error.filename}: {cause}" if error.filename else cause


def cannot_read(error: OSError) -> str:
    code = errno.errorcode.get(error.errno or 0)
    return f"cannot read {explain(error)}" + (f" ({code})" if code else "")


def unreadable(subject: str, error: OSError) -> Problem:
    remedy = "check its owner and mode" if isinstance(error, PermissionError) else "start it again; dmesg"
    return Problem(subject, cannot_read(error), remedy)
