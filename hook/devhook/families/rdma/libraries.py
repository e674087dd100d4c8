"""The adapters that a job's variables tell its libraries to use, and that Slurm says it has."""

from collections.abc import Collection, Iterator

from devhook.model.grant import Terms

_PLAIN_LISTS = ("UCX_NET_DEVICES", "NVSHMEM_HCA_LIST", "OMPI_MCA_btl_openib_if_include")


def nccl_uses(terms: Terms, name: str) -> bool:
    words = terms.words("NCCL_IB_HCA")
    excluding = bool(words) and words[0].startswith("^")
    return not words or any(_matches(entry, name) for entry in _nccl_entries(words)) != excluding


def _nccl_entries(words: list[str]) -> list[tuple[str, bool]]:
    """Each name, and whether it must match exactly. Both marks, ^ and =, hold for the whole list."""
    exact = words[0].removeprefix("^").startswith("=")
    return [(word.lstrip("^=").partition(":")[0], exact) for word in words]


def _matches(entry: tuple[str, bool], name: str) -> bool:
    return name == entry[0] if entry[1] else name.startswith(entry[0])


def named_in_vain(
    terms: Terms, usable: Collection[str], known: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Each variable, with the adapters that it names and that are not among the usable ones."""
    if (words := terms.words("NCCL_IB_HCA")) and not words[0].startswith("^"):
        entries = _nccl_entries(words)
        yield "NCCL_IB_HCA", [entry[0] for entry in entries if not any(_matches(entry, n) for n in usable)]
    for variable in _PLAIN_LISTS:
        if (words := terms.words(variable)) and not words[0].startswith("^"):
            # To UCX, an entry with no port is a netdev, for TCP.
            names = [word.partition(":")[0] for word in words if ":" in word or word in known]
            yield variable, [name for name in names if name not in usable and "*" not in name]


def way_to_adapters(terms: Terms) -> str:
    """For a job whose cgroup has none. Slurm withholds them from tasks that it binds to GPUs."""
    if terms.env.get("SLURM_STEP_NICS") and terms.env.get("SLURMD_TRES_BIND"):
        return "add --accel-bind=n to srun"
    return "ask the scheduler for them (--gres)"
