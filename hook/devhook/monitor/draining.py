"""Whether a node is to be drained or resumed, and the reason that Slurm is given."""

from collections.abc import Mapping

from devhook.errors import printable, shorten
from devhook.families import FAMILIES, family_named
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, NETWORK_ROLES, Observation
from devhook.monitor.fitness import Health, examine
from devhook.monitor.service import look_once
from devhook.policy import load_policy
from devhook.slurm import control
from devhook.slurm.allocation import GPUS, readings
from devhook.survey import Survey

_MAX_REASON = 200


def families_for(job: Mapping[str, str] | None) -> tuple[str, ...]:
    """Returns those that a job may have, going by its prolog's variables, or all of them."""
    roles = (*NETWORK_ROLES, *[ACCELERATOR] * bool(job and job.get("SLURM_JOB_GPUS")))
    return tuple(family.name for family in FAMILIES if job is None or family.role in roles)


def examine_for_job(survey: Survey, with_expect: bool, job: Mapping[str, str]) -> Health:
    """Looks only at the devices that a prolog's variables say the job has."""
    ids = job.get("SLURM_JOB_GPUS", "")

    def allocated(seen: Observation) -> set[Device]:
        # Slurm does not tell a prolog a job's adapters. Once an allocated GPU has gone, ids tell nothing.
        is_counted = family_named(seen.grant.family).role == ACCELERATOR and seen.scan.spare is None
        return set().union(*readings(survey.host, seen.scan.devices, GPUS, ids * is_counted, job))

    return examine(survey, with_expect, allocated)


def judge_node(with_expect: bool, job: Mapping[str, str] | None) -> tuple[str, tuple[str, ...], list[str]]:
    """Returns the reason to drain, how the reasons start that no longer hold, and what to log."""
    survey, _ = look_once(policy := load_policy(), families_for(job))
    faults, doubts, beyond_doubt = (
        examine(survey, with_expect) if job is None else examine_for_job(survey, with_expect, job)
    )
    warnings = [f"devhook: warning: {doubt.sentence()}" for doubt in doubts]
    if not faults:
        mended = tuple(f"{control.MARK}{each}: " for each in beyond_doubt) if doubts else (control.MARK,)
        return "", mended if policy.enforce else (), warnings
    more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
    # scontrol treats quotes as its own.
    said = printable(f"{control.MARK}{faults[0].subject}: {faults[0].text}").replace('"', "'")
    reason = shorten(said, _MAX_REASON) + more
    if policy.enforce:
        return reason, (), warnings
    return "", (), [*warnings, f"{reason}, which would drain the node but for enforce = false"]
