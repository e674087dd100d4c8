"""What a container's variables ask for."""

from collections.abc import Iterable, Mapping

from devhook.errors import BadInput
from devhook.families import FAMILIES
from devhook.families.interface import Family
from devhook.model.selection import Selection, parse_selection


class Request:
    """It is false when it asks nothing of devhook, as when all its variables are among the advisory ones."""

    def __init__(self, env: Mapping[str, str], advisory: frozenset[str] = frozenset()) -> None:
        self.env, self._advisory = env, advisory
        selections = (
            _selection(family, variable, env[variable])
            for family in FAMILIES
            for variable in family.variables
            if variable in env
        )
        self.selections = {selection.variable: selection for selection in selections if selection}
        self.strict = env.get("DEVHOOK_STRICT", "").strip("\"' \r").lower() in ("1", "true", "yes")

    def __bool__(self) -> bool:
        return not self._advisory.issuperset(self.selections)

    def __str__(self) -> str:
        return " ".join(map(str, self.selections.values()))

    def only(self, wanted: Mapping[str, str]) -> "Request":
        """The same container, asking for this in place of what its variables say."""
        return Request({**self.env, **dict.fromkeys(self.selections, ""), **wanted})


def _selection(family: Family, variable: str, value: str) -> Selection | None:
    try:
        return parse_selection(variable, value, family.takes_auto, family.spell)
    except BadInput as error:
        if not family.lenient:
            raise
        return Selection(variable, value, flaw=f"it is{str(error).removeprefix(f'{variable}:')}")


def parse_env(entries: Iterable[str]) -> dict[str, str]:
    """The last entry for a name wins, as in the runtimes and enroot."""
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}
