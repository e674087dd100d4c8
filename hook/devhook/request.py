"""What a container's variables ask for."""

from collections.abc import Iterable, Mapping

from devhook.families import FAMILIES
from devhook.model.selection import parse_selection


class Request:
    """It is false when it asks for nothing."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env
        selections = (
            parse_selection(variable, env.get(variable, ""), family.takes_auto, family.spell)
            for family in FAMILIES
            for variable in family.variables
        )
        self.selections = {selection.variable: selection for selection in selections if selection}
        self.strict = env.get("DEVHOOK_STRICT", "").strip("\"' \r").lower() in ("1", "true", "yes")

    def __bool__(self) -> bool:
        return bool(self.selections)

    def __str__(self) -> str:
        return " ".join(map(str, self.selections.values()))

    def only(self, wanted: Mapping[str, str]) -> "Request":
        """The same container, asking for this in place of what its variables say."""
        return Request({**self.env, **dict.fromkeys(self.selections, ""), **wanted})


def parse_env(entries: Iterable[str]) -> dict[str, str]:
    """The last entry for a name wins, as in the runtimes and enroot."""
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
