"""What an image says that it needs, in its NVIDIA_REQUIRE_* variables."""

import operator
import re
from collections.abc import Iterator
from typing import NamedTuple

from devhook.errors import NOTE, Finding, shorten
from devhook.families.nvidia import CUDA_VERSION
from devhook.families.nvidia.compat import Compat, is_for_consumers
from devhook.families.nvidia.versions import Version, architecture_of, brands_of, cuda_of, parse_version
from devhook.model.grant import Grant, Terms

_COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MAX_LENGTH = 65536
_COMPAT_CHOICE = r"brand=\w+,driver>=\d+,driver<\d+"
# From CUDA 11, a program mostly runs on any driver of its major version.
_FIRST_WITH_MINOR_COMPATIBILITY = 11


class Platform(NamedTuple):
    """A term about what is not known, which is an empty version here, holds."""

    cuda: Version
    driver: Version
    arch: Version
    brands: set[str]


def holds(requirement: str, platform: Platform) -> bool:
    """A space means or, and a comma means and."""
    choices = [[term for term in choice.split(",") if term] for choice in requirement[:_MAX_LENGTH].split()]
    return not any(choices) or any(
        all(_term_holds(term, platform) for term in terms) for terms in choices if terms
    )


def _term_holds(term: str, platform: Platform) -> bool:
    if not (parts := re.fullmatch(r"(cuda|driver|arch|brand)(!=|<=|>=|=|<|>)(.+)", term.lower())):
        return True
    name, sign, value = parts.groups()
    if name == "brand":
        return sign not in ("=", "!=") or (value in platform.brands) == (sign == "=")
    have, need = getattr(platform, name), parse_version(value)
    size = max(len(have), len(need))
    return not (have and need) or bool(
        _COMPARISONS[sign](*((*v, *[0] * (size - len(v))) for v in (have, need)))
    )


def _requirements(terms: Terms) -> dict[str, str]:
    env, switch = terms.env, terms.env.get("NVIDIA_DISABLE_REQUIRE", "")
    # enroot's own hook takes any value for true.
    if switch.lower() in ("1", "t", "true") or (switch and terms.target.under_enroot):
        return {}
    names = (
        name
        for name in env
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    )
    found = {name: env[name] for name in sorted(names)}
    if "NVIDIA_REQUIRE_CUDA" not in env and (version := parse_version(env.get("CUDA_VERSION", ""))):
        found["CUDA_VERSION"] = f"cuda>={_written(version[:2])}"
    return found


def _without_compat_choices(requirement: str) -> str:
    """After `cuda>=`, CUDA images list the brands and drivers on which their compat libraries work."""
    first, *others = requirement[:_MAX_LENGTH].split() or [""]
    if not first.lower().startswith("cuda>="):
        return requirement
    return " ".join([first, *(each for each in others if not re.fullmatch(_COMPAT_CHOICE, each.lower()))])


def cuda_version(grant: Grant) -> Iterator[Finding]:
    gpus = [device.facts for device in grant.held if device.facts]
    if not gpus or (grant.image is None and not grant.terms.target.image_is_complete):
        return
    compat: Compat = grant.image or Compat()
    driver = parse_version(grant.scan.facts.driver_version)
    cuda = compat.cuda if compat.files else cuda_of(driver)
    platforms = [Platform(cuda, driver, architecture_of(gpu.pci_id), brands_of(gpu.model)[0]) for gpu in gpus]
    for variable, requirement in _requirements(grant.terms).items():
        if grant.image is not None and not compat.files:
            requirement = _without_compat_choices(requirement)
        if not (unmet := [platform for platform in platforms if not holds(requirement, platform)]):
            continue
        drivers_cuda = _written(cuda_of(driver)) or "of a version not known"
        has = f"driver {grant.scan.facts.driver_version} has CUDA {drivers_cuda}"
        if compat.files:
            has += f", or {_written(cuda)} with the image's compat libraries"
        elif compat.why_not:
            has += f", and {compat.why_not}"
        model = gpus[platforms.index(unmet[0])].model
        needs = f"the image needs {shorten(requirement.split()[0], 60)}"
        text = f"{needs}, but on this {model}, {has}"
        same_major = (cuda[0], 999) if cuda and cuda[0] >= _FIRST_WITH_MINOR_COMPATIBILITY else cuda
        if all(holds(requirement, platform._replace(cuda=same_major)) for platform in unmet):
            yield CUDA_VERSION.finding(
                variable, f"{text}, which works for all but new features and PTX", level=NOTE
            )
        elif any(holds(requirement, platform._replace(cuda=(), driver=())) for platform in unmet):
            yield CUDA_VERSION.finding(variable, text, _ways_out(compat, model))
        else:
            # No driver would do.
            text = f"{needs}, which this {model} does not meet"
            yield CUDA_VERSION.finding(variable, text, "use another kind of GPU, or an image for this one")


def _ways_out(compat: Compat, model: str) -> str:
    may_help = not (compat.files or compat.why_not or is_for_consumers(model))
    add_compat = "add cuda-compat to this one, " if may_help else ""
    return f"use an image with an older CUDA, {add_compat}or have the driver upgraded"


def _written(version: Version) -> str:
    return ".".join(map(str, version))
