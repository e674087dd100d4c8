"""The adapters that a job's variables tell its libraries to use, and that Slurm says it has."""

from collections.abc import Collection, Iterable, Iterator

from devhook.model.grant import Terms

_PLAIN_LISTS = ("UCX_NET_DEVICES", "NVSHMEM_HCA_LIST", "OMPI_MCA_btl_openib_if_include")
_LISTS = ("NCCL_IB_HCA", *_PLAIN_LISTS)
# Each library's variable for a GID, and its variable for the adapters that this is to apply to.
GID_VARIABLES = {
    "NCCL_IB_GID_INDEX": "NCCL_IB_HCA",
    "UCX_IB_GID_INDEX": "UCX_NET_DEVICES",
    "NVSHMEM_IB_GID_INDEX": "NVSHMEM_HCA_LIST",
}


def nccl_uses(terms: Terms, name: str) -> bool:
    return _selects(terms, "NCCL_IB_HCA", name)


def _selects(terms: Terms, variable: str, name: str) -> bool:
    """Whether a library's own variable leaves it this adapter."""
    if not (words := terms.words(variable)):
        return True
    if variable == "NCCL_IB_HCA":
        entries = _nccl_entries(words)
    else:
        patterns = ("*" if word == "all" else word.lstrip("^=").partition(":")[0] for word in words)
        entries = [(pattern.partition("*")[0], "*" not in pattern) for pattern in patterns]
    return any(_matches(entry, name) for entry in entries) != words[0].startswith("^")


def chosen_among(terms: Terms, names: Collection[str], variables: Iterable[str] = _LISTS) -> Collection[str]:
    """Those that the job's libraries will use. All, if its variables choose none of them."""
    written = [variable for variable in variables if terms.words(variable)]
    return [name for name in names if any(_selects(terms, each, name) for each in written)] or names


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
    """For a job whose cgroup has none. Slurm 22.05 withholds them from tasks that it binds to GPUs."""
    if terms.env.get("SLURM_STEP_NICS") and terms.env.get("SLURMD_TRES_BIND"):
        return "ask for GPUs with --gpus-per-node; or, on Slurm 22.05 alone, add --accel-bind=n to srun"
    return "ask the scheduler for them (--gres)"
