"""How a step ends, unless it returns what it saw."""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(condition, otherwise):
    if not condition:
        raise Failed(otherwise)
