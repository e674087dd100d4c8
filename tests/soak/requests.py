"""Random requests. Each is made from its meaning, so that the model needs no parser."""

from dataclasses import dataclass, field, replace

from .families import FAMILIES

# Where a selection is written.
VARIABLE, DEFAULT, CDI = "variable", "default", "CDI"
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
    none: bool = False
    auto: bool = False
    source: str = VARIABLE


def random_instance(rng, gpu, indexed):
    instance = rng.choice(gpu.instances)
    by_index = f"{indexed.index(gpu)}:{gpu.instances.index(instance)}"
    return rng.choice([*instance.selectors, by_index]), [instance]


def random_selector(rng, devices, indexed):
    """A word, and the devices that it stands for."""
    device = rng.choice(devices)
    # NVML knows nothing of a GPU that the job's cgroup denies, and so nothing of its instances.
    if device.instances and device in indexed and rng.random() < 0.6:
        return random_instance(rng, device, indexed)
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


def random_selection(rng, case, family, variable, only_names=False):
    devices = case.devices_of(family)
    takes_all = bool(dict(family.variables)[variable])
    counted = family.counted(variable, devices) if takes_all else []
    passed_over = case.outside if family.counts_within_job else ()
    indexed = [device for device in counted if not device.driverless and device not in passed_over]
    selection = Selection(family, variable, counted)
    forms = {"names": 10 * bool(devices), "unknown": 1}
    if not only_names:
        forms |= {"none": 1, "void": 0.5, "all": 6 * takes_all, "all but": 3 * bool(counted)}
        forms["auto"] = 9 * family.takes_auto * (1 if has_gpus(case) else 0.1)
        forms["all"] *= 2 if case.step else 1
    (form,) = rng.choices(list(forms), forms.values())
    if form in ("names", "void", "unknown") and devices:
        for _ in range(rng.choice((1, 1, 2, 3))):
            word, meant = random_selector(rng, devices, indexed)
            selection.words.append(word)
            selection.named += meant
    if form == "all":
        selection.everything, selection.words = True, [rng.choice(("all", "all", "ALL"))]
        selection.words += ["auto"] * (family.takes_auto and rng.random() < 0.1)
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
        selection.void, selection.none, selection.auto = form == "void", form == "none", form == "auto"
        selection.named = []
        selection.words.append(form)
    return selection


def has_gpus(case):
    return any(device.family.is_gpu for device in case.host.devices)


def random_families(rng, devices):
    present = [family for family in FAMILIES if any(device.family is family for device in devices)]
    weights = [0.1 + sum(device.family is family for device in devices) for family in FAMILIES]
    asked = {*rng.choices(FAMILIES, weights), *(family for family in present if rng.random() < 0.25)}
    return [family for family in FAMILIES if family in asked]


def random_selections(rng, case):
    selections = []
    for family in random_families(rng, case.devices):
        variables = family.variables if rng.random() < 0.1 else [rng.choice(family.variables)]
        # The docs do not say how one variable's `none` or exclusion bears on another of its family.
        only_names = len(variables) > 1
        selections += [random_selection(rng, case, family, variable, only_names) for variable, _ in variables]
    gpus = [device for device in case.host.devices if device.family.is_gpu]
    wants_gpus = case.step or any(selection.auto for selection in (*selections, *case.defaults))
    if gpus and wants_gpus and not any(each.family.is_gpu for each in selections) and rng.random() < 0.85:
        family = (case.step.tasks[0][0] if case.step else rng.choice(gpus)).family
        selections.append(random_selection(rng, case, family, family.variables[0][0]))
    return selections


def random_defaults(rng, case):
    defaults = []
    for family in random_families(rng, case.devices):
        variable, _ = rng.choice(family.variables)
        default = random_selection(rng, case, family, variable)
        if rng.random() < 0.15:
            default = Selection(family, variable, default.counted, ["none"], none=True)
        defaults.append(replace(default, source=DEFAULT))
    return defaults


def random_cdi_selections(rng, case):
    host = case.host
    offered = [device for device in host.devices if device.family.has_cdi_kind]
    selections = []
    for family in (family for family in random_families(rng, offered) if family.has_cdi_kind):
        # A kind has what its family's widest variable counts.
        devices, (variable, key) = host.of(family), family.variables[-1]
        selection = Selection(family, variable, family.counted(variable, devices), source=CDI)
        # The docs do not say what a fresh spec's `all` does about a broken VFIO device.
        if rng.random() < 0.35 and (key or not case.has_fresh_specs):
            selection.words, selection.everything = ["all"], bool(key)
            # An old spec lists each device, whatever policy says now.
            selection.named = [] if case.has_fresh_specs else devices
        else:
            selection.named = rng.sample(devices, min(len(devices), rng.choice((1, 1, 2))))
            selection.words = [device.name for device in selection.named]
        selections += [selection] * bool(devices)
    return selections
