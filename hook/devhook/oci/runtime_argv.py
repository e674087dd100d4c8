"""As much of runc's and crun's command line as devhook needs."""

_GLOBALS_WITH_VALUE = ("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager")


class RuntimeCall:
    def __init__(self, arguments: list[str]) -> None:
        position = 0
        while position < len(arguments) and arguments[position].startswith("-"):
            position += 2 if arguments[position].lstrip("-") in _GLOBALS_WITH_VALUE else 1
        self.globals = arguments[:position]
        self.command = "".join(arguments[position : position + 1])
        self.rest = arguments[position + 1 :]
        path = option(self.globals, "log")
        is_file = path.removeprefix("file:").startswith("/")
        self.log = (path, option(self.globals, "log-format") == "json") if is_file else None

    @property
    def container(self) -> str:
        """Engines put the id last, and Slurm's examples put only the bundle after it."""
        words = self.rest[:-2] if self.rest[-2:-1] in (["-b"], ["--bundle"]) else self.rest
        return "".join([word for word in words if not word.startswith("-")][-1:])


def option(arguments: list[str], *names: str) -> str:
    """The value of `--name VALUE` or `--name=VALUE`, with one dash or two. The last one wins."""
    value = ""
    for position, argument in enumerate(arguments):
        name, equals, attached = argument.lstrip("-").partition("=")
        if argument.startswith("-") and name in names:
            value = attached if equals else "".join(arguments[position + 1 : position + 2])
        elif argument[:1] == "-" and argument[1:2] in names and argument[2:3] in ("/", "."):
            value = argument[2:]  # crun also takes -b/path.
    return value
