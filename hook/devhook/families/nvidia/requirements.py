"""What an image says that it needs, in its NVIDIA_REQUIRE_* variables."""

import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import shorten
from devhook.families.nvidia import CUDA_VERSION, LIBCUDA
from devhook.families.nvidia.compat import Compat, is_for_consumers, read_compat, with_compat
from devhook.families.nvidia.gpus import gpus_of
from devhook.families.nvidia.scan import host_of
from devhook.families.nvidia.versions import (
    Version,
    architecture_of,
    brands_of,
    cuda_of,
    parse_version,
    written,
)
from devhook.linux.image import Image, TooMuchWork
from devhook.linux.loader import Loader
from devhook.model.checks import REMARK, Finding
from devhook.model.grant import Edits, Observation, Terms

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
    if switch.lower() in ("1", "t", "true"):
        return {}
    names = (
        name
        for name in env
        if name.startswith("NVIDIA_REQUIRE_") and not name.startswith("NVIDIA_REQUIRE_JETPACK")
    )
    found = {name: env[name] for name in sorted(names)}
    if "NVIDIA_REQUIRE_CUDA" not in env and (version := parse_version(env.get("CUDA_VERSION", ""))):
        found["CUDA_VERSION"] = f"cuda>={written(version[:2])}"
    return found


def _without_compat_choices(requirement: str) -> str:
    """After `cuda>=`, CUDA images list the brands and drivers on which their compat libraries work."""
    first, *others = requirement[:_MAX_LENGTH].split() or [""]
    if not first.lower().startswith("cuda>="):
        return requirement
    return " ".join([first, *(each for each in others if not re.fullmatch(_COMPAT_CHOICE, each.lower()))])


def fit_image(image: "Image | None", seen: Observation) -> Edits:
    compat = read_compat(Loader(image), seen) if image else None
    is_judged = compat is not None or seen.terms.spec.image_is_complete
    files = with_compat(seen.grant.edits.files, compat or Compat())
    findings = (*_mismatch(image, seen, compat), *_cuda_version(seen, compat)) if is_judged else ()
    return Edits(files=files, findings=findings)


def _mismatch(image: "Image | None", seen: Observation, compat: Compat | None) -> Iterator[Finding]:
    """The container may have a libcuda from elsewhere. One with every device may be there to mend this."""
    facts = host_of(seen.scan)
    audits = [audit for audit in seen.grant.audits if audit.device in seen.held]
    is_passive = seen.terms.spec.has_every_device and not any(audit.required for audit in audits)
    if not facts.mismatch or is_passive or not gpus_of(seen.held) or (compat and compat.files):
        return
    with suppress(TooMuchWork):
        if image and _has_libcuda(Loader(image), f"libcuda.so.{facts.driver_version}"):
            return
    yield facts.mismatch._replace(origin=audits[0].origin if audits else "")


def _has_libcuda(loader: Loader, name: str) -> bool:
    """Under CDI, a later hook makes the link."""
    found = loader.find(LIBCUDA)
    return bool(loader.find(name) or (found and loader.image.real_name(found.path) == name))


def _cuda_version(seen: Observation, found: Compat | None) -> Iterator[Finding]:
    gpus, compat, version = gpus_of(seen.held), found or Compat(), host_of(seen.scan).driver_version
    driver = parse_version(version)
    cuda = compat.cuda if compat.files else cuda_of(driver)
    platforms = [Platform(cuda, driver, architecture_of(gpu.pci_id), brands_of(gpu.model)[0]) for gpu in gpus]
    for variable, requirement in _requirements(seen.terms).items():
        if found is not None and not compat.files:
            requirement = _without_compat_choices(requirement)
        if not (unmet := [platform for platform in platforms if not holds(requirement, platform)]):
            continue
        drivers_cuda = written(cuda_of(driver)) or "of a version not known"
        has = f"driver {version} has CUDA {drivers_cuda}"
        if compat.files:
            has += f", or {written(cuda)} with the image's compat libraries"
        elif compat.why_not:
            has += f", and {compat.why_not}"
        model = gpus[platforms.index(unmet[0])].model
        needs = f"the image needs {shorten(requirement.split()[0], 60)}"
        text = f"{needs}, but on this {model}, {has}"
        same_major = (cuda[0], 999) if cuda and cuda[0] >= _FIRST_WITH_MINOR_COMPATIBILITY else cuda
        if all(holds(requirement, platform._replace(cuda=same_major)) for platform in unmet):
            yield CUDA_VERSION.meaning(REMARK).finding(
                variable, f"{text}, which works for all but new features and PTX"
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
