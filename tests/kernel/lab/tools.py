"""Running programs, on either side."""

import shlex
import subprocess
from pathlib import Path


class LabError(Exception):
    """The lab is broken, as opposed to the code under test."""


def run(*command: str | Path, cwd: Path | None = None, stdin: str = "") -> str:
    """Return the command's output, or raise with all that it printed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, cwd=cwd, input=stdin, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise LabError(f"cannot run {words[0]}: {error}") from None
    if done.returncode:
        raise LabError(f"{shlex.join(words)} exited with {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout
