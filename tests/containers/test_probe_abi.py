"""The probe's idea of libibverbs and libfabric, judged by a compiler with their real headers."""

import ctypes
import re
import subprocess

import pytest

from devhook.probe.ways import fabric_abi, verbs_abi
from tests.support.tools import need

HEADERS = {
    verbs_abi: ("IBV_", ["infiniband/verbs.h"]),
    fabric_abi: ("FI_", [f"rdma/{name}.h" for name in ("fabric", "fi_cm", "fi_endpoint", "fi_errno")]),
}


def claims(module, prefix):
    for name, value in vars(module).items():
        if re.fullmatch("[A-Z][A-Z_0-9]+", name) and isinstance(value, int):
            yield f"{prefix}{name} == {value}ULL"
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            kind, fields = f"struct {value.__name__}", dict(value._fields_)
            for field in (field for field in fields if field[0] != "_"):
                member = field.replace("__", ".")
                yield f"offsetof({kind}, {member}) == {getattr(value, field).offset}"
                if field not in ("ops", "device"):
                    yield f"sizeof((({kind} *)0)->{member}) == {getattr(value, field).size}"
            if "_rest" in fields:
                yield f"sizeof({kind}) <= {ctypes.sizeof(value)}"
    for name, (table, function) in getattr(module, "METHODS", {}).items():
        owner, member, method = name.split(".")
        yield f"offsetof(struct {owner}, {member}) == {8 * table}"
        yield f"offsetof(typeof(*((struct {owner} *)0)->{member}), {method}) == {8 * function}"


@pytest.mark.source_only
@pytest.mark.parametrize("module", HEADERS, ids=lambda module: module.__name__.rpartition(".")[2])
def test_every_number_and_offset_is_the_headers(module):
    prefix, headers = HEADERS[module]
    lines = [f"#include <{header}>" for header in ("stddef.h", *headers)]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims(module, prefix)]
    assert len(lines) > 80

    argv = [need("gcc"), "-fsyntax-only", "-fno-diagnostics-show-caret", "-xc", "-"]
    done = subprocess.run(argv, input="\n".join(lines), capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
