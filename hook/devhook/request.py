"""What a container's variables ask for."""

from collections.abc import Iterable, Mapping

from devhook.families import FAMILIES

STRICT_VARIABLE, TEST_VARIABLE = "DEVHOOK_STRICT", "DEVHOOK_TEST"


class Request:
    """It is false when no variable asks for anything."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        parsed = (f.parse(name, env[name]) for f in FAMILIES for name in f.variables if name in env)
        self.selections = {selection.variable: selection for selection in parsed if selection}
        self.strict, self.tests = (
            env.get(name, "").strip("\"' \r").lower() in ("1", "true", "yes")
            for name in (STRICT_VARIABLE, TEST_VARIABLE)
        )

    def __bool__(self) -> bool:
        return bool(self.selections)

    def __str__(self) -> str:
        return " ".join(map(str, self.selections.values()))

    def only(self, wanted: Mapping[str, str]) -> "Request":
        """Returns the same container's request, asking for this in place of what its variables say."""
        return Request({**self.env, **dict.fromkeys(self.selections, ""), **wanted})


def parse_env(entries: Iterable[str]) -> dict[str, str]:
    """The last entry for a name wins, as in the runtimes and enroot."""
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
