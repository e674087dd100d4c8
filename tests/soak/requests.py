"""Random requests. Each is made from its meaning, so that the model needs no parser."""

from dataclasses import dataclass, field

UNKNOWN = ("99", "mlx5_77", "0000:ff:1f.7", "bogus", "8d1a4cff-0000-4b6f-a3d8-1c7e90f2b645")


@dataclass
class Selection:
    family: object
    variable: str
    # The devices that `all` and indices count, and a function that would be one if it had a driver.
    counted: list
    words: list = field(default_factory=list)
    everything: bool = False
    named: list = field(default_factory=list)
    excluded: list = field(default_factory=list)
    unknown: bool = False
    void: bool = False


def random_selector(rng, devices, indexed):
    """A word, and the devices that it stands for."""
    device = rng.choice(devices)
    if device in indexed and rng.random() < 0.5:
        first = indexed.index(device)
        if rng.random() < 0.2:
            last = rng.randrange(first, len(indexed))
            return f"{first}-{last}", indexed[first : last + 1]
        return str(first), [device]
    word = rng.choice(device.selectors)
    if word != device.bdf:
        return word, [other for other in devices if word in other.selectors]
    spelling = rng.choice((word, word, word.upper(), word.removeprefix("0000:")))
    return spelling, [other for other in devices if other.bdf == word]


def random_selection(rng, family, variable, takes_all, devices, only_names=False):
    counted = family.counted(variable, devices) if takes_all else []
    indexed = [device for device in counted if not device.driverless]
    selection = Selection(family, variable, counted)
    forms = {"names": 10 * bool(devices), "unknown": 1}
    if not only_names:
        forms |= {"none": 1, "void": 0.5, "all": 6 * takes_all, "all but": 3 * bool(counted)}
    (form,) = rng.choices(list(forms), forms.values())
    if form in ("names", "void", "unknown") and devices:
        for _ in range(rng.choice((1, 1, 2, 3))):
            word, meant = random_selector(rng, devices, indexed)
            selection.words.append(word)
            selection.named += meant
    if form == "all":
        selection.everything, selection.words = True, [rng.choice(("all", "all", "ALL"))]
    elif form == "all but":
        selection.everything, selection.words = True, rng.choice((["all"], []))
        for _ in range(rng.choice((1, 1, 2))):
            word, meant = random_selector(rng, counted, indexed)
            selection.words.append(f"^{word}")
            selection.excluded += meant
    elif form == "unknown":
        selection.unknown = True
        if takes_all and rng.random() < 0.4:
            selection.everything, selection.named, selection.words = True, [], ["all"]
        selection.words.append(rng.choice(("", "^") if selection.everything else ("",)) + rng.choice(UNKNOWN))
    elif form != "names":
        selection.void = form == "void"
        selection.words.append(form)
    return selection


def random_selections(rng, families, devices):
    present = [family for family in families if any(device.family is family for device in devices)]
    weights = [0.1 + sum(device.family is family for device in devices) for family in families]
    asked = {*rng.choices(families, weights), *(family for family in present if rng.random() < 0.25)}
    selections = []
    for family in (family for family in families if family in asked):
        own = [device for device in devices if device.family is family]
        variables = family.variables if rng.random() < 0.1 else [rng.choice(family.variables)]
        # The docs do not say how one variable's `none` or exclusion bears on another of its family.
        selections += [
            random_selection(rng, family, variable, bool(key), own, only_names=len(variables) > 1)
            for variable, key in variables
        ]
    return selections
