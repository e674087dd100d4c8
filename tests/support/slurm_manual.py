"""A site that follows docs/slurm.md."""

import re

from .tools import REPO

MANUAL = (REPO / "docs/slurm.md").read_text()


def manuals_files():
    """Each of Slurm's files, with all the lines that the manual has for it."""
    files = {}
    for name, lines in re.findall(r"(?m)^# (\w+\.conf)\n((?:[^#`\n].*\n)+)", MANUAL):
        files[name] = files.get(name, "") + lines
    return files
