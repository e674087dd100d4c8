"""The variables by which a job tells its libraries which adapters to use."""

from collections.abc import Collection, Iterable

from devhook.model.grant import Terms
from devhook.model.network import Selects


def _nccl_list(words: list[str]) -> list[tuple[str, bool]]:
    """An entry is a prefix, unless the list starts with =. Both ^ and = hold for the whole list."""
    exact = words[0].removeprefix("^").startswith("=")
    return [(word.lstrip("^=").partition(":")[0], exact) for word in words]


def _patterns(words: list[str]) -> list[tuple[str, bool]]:
    patterns = ("*" if word == "all" else word.lstrip("^=").partition(":")[0] for word in words)
    return [(pattern.partition("*")[0], "*" not in pattern) for pattern in patterns]


def _has_port_or_is_known(word: str, known: Collection[str]) -> bool:
    """To UCX, an entry with no port is a netdev, for TCP."""
    return (":" in word or word in known) and "*" not in word


NCCL = Selects("NCCL_IB_HCA", _nccl_list)
_UCX = Selects("UCX_NET_DEVICES", _patterns, _has_port_or_is_known)
_NVSHMEM = Selects("NVSHMEM_HCA_LIST", _patterns, _has_port_or_is_known)
LISTS = (NCCL, _UCX, _NVSHMEM, Selects("OMPI_MCA_btl_openib_if_include", _patterns, _has_port_or_is_known))
# Each library's variable for a GID, and its list of the adapters that this is to apply to.
GID_VARIABLES = {"NCCL_IB_GID_INDEX": NCCL, "UCX_IB_GID_INDEX": _UCX, "NVSHMEM_IB_GID_INDEX": _NVSHMEM}


def chosen_among(terms: Terms, names: Collection[str], lists: Iterable[Selects] = LISTS) -> Collection[str]:
    """Returns those that the job's libraries will use: all, if its variables choose none of them."""
    written = [(row, words) for row in lists if (words := terms.words(row.variable))]
    return {name for name in names if any(row.allows(words, name) for row, words in written)} or names
