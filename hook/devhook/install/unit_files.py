"""The command that a systemd service will run, read from its files so that systemd need not be running."""

import os
import re
import shlex

from devhook.linux.files import list_directory, read_attribute

# The first that has a file of some name wins.
_DIRECTORIES = tuple(
    f"{top}/systemd/system" for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")
)
_ASSIGNMENT = r"""(?m)^[ \t]*(?:export +)?(\w+)=(?:"((?:\\.|[^"\\])*)"|'([^']*)'|(.*))"""


def command_of(unit: str) -> list[str]:
    """Returns its words, with the variables filled in, or nothing if there is no such service."""
    settings, variables = _settings(unit), dict[str, str]()
    for line in settings.get("Environment", ()):
        variables |= dict(word.partition("=")[::2] for word in words_of(line))
    for path in settings.get("EnvironmentFile", ()):
        variables |= variables_in(path.removeprefix("-"))
    command = "".join(settings.get("ExecStart", [])[-1:])
    return words_of(re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], ""), command))


def variables_in(path: str) -> dict[str, str]:
    return {name: "".join(value) for name, *value in re.findall(_ASSIGNMENT, _joined_lines(path))}


def words_of(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()  # systemd too takes a variable with an open quote.


def _settings(unit: str) -> dict[str, list[str]]:
    paths = [f"{directory}/{unit}" for directory in _DIRECTORIES]
    drop_ins = {name: f"{path}.d/{name}" for path in reversed(paths) for name in list_directory(f"{path}.d")}
    files = [path for path in paths if os.path.exists(path)][:1]
    files += [drop_ins[name] for name in sorted(drop_ins) if files and name.endswith(".conf")]
    settings: dict[str, list[str]] = {}
    for path in files:
        for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t\r]*$", _joined_lines(path)):
            # An empty value empties the list.
            settings[key] = [*settings.get(key, ()), value] if value else []
    return settings


def _joined_lines(path: str) -> str:
    return re.sub(r"\\\r?\n", " ", re.sub(r"(?m)^[ \t]*[#;].*\n", "", read_attribute(path)))
