"""Bad files get one clear line and exit 2. Files as people save them just work."""

import json
import shutil

import pytest

from devhook.samples import six_adapters
from tests.support.tools import REPO

DEEP = "[" * 200_000
JSON_FAULTS = {
    "empty": ("", "empty"),
    "cut": ('{"id": "a", "process": {"env": ["', "it ends too early"),
    "not-json": ("id: a", "not valid JSON"),
    "binary": ("\0\udcff\udcfe", "not valid "),
    "list": ("[]", "is not of type 'object'"),
    "deep": (DEEP, "nested too deeply"),
    "huge-number": ("1" * 9000, "too long"),
    "oversized": (" " * (16 << 20) + "{}", "larger than the limit of 16 MiB"),
}
FAULTS = {
    **{
        f"{name}-{kind}": (name, *fault)
        for name in ("state.json", "bundle/config.json", "host.json")
        for kind, fault in JSON_FAULTS.items()
    },
    "pid": ("state.json", '{"id": "a", "bundle": "bundle", "pid": "1"}', "pid: '1' is not of type 'integer'"),
    "no-bundle": ("state.json", '{"id": "a"}', "'bundle' is a required property"),
    "env": ("bundle/config.json", '{"process": {"env": [1]}}', "process.env[0]: 1 is not of type 'string'"),
    "no-root": (
        "bundle/config.json",
        '{"process": {"env": ["RDMA_VISIBLE_DEVICES=0"]}}',
        "'root' is a required",
    ),
    "root": (
        "bundle/config.json",
        '{"root": {"path": "\\u0000"}, "process": {"env": ["RDMA_VISIBLE_DEVICES=0"]}}',
        "root.path",
    ),
    "format": (
        "host.json",
        '{"format": 2, "files": {}, "links": {}, "nodes": {}}',
        "format: 2 is not one of [1]",
    ),
    "policy-cut": ("policy.toml", 'deny = ["a', "not valid TOML"),
    "policy-key": ("policy.toml", "[rdma]\nisssm = 1", "unknown key rdma.isssm; did you mean issm?"),
    "policy-table": ("policy.toml", 'umad = "never"', "unknown key umad"),
    "policy-value": ("policy.toml", '[rdma]\numad = "no"', "rdma.umad: 'no' is not one of"),
    "policy-type": ("policy.toml", 'deny = "mlx5_0"', "deny: 'mlx5_0' is not of type 'array'"),
    "policy-index": ("policy.toml", 'deny = ["0"]', "deny: '0' is not one device's"),
    "policy-list": ("policy.toml", 'deny = ["ib0,ib1"]', "deny: 'ib0,ib1' is not one device's"),
    "policy-count": ("policy.toml", "[expect]\nnvidia = 8.0", "expect.nvidia: 8.0 is not of type 'integer'"),
    "policy-path": ("policy.toml", '[nvidia]\ndriver_root = "x"', "not an absolute path"),
    "policy-deep": ("policy.toml", f"deny = {DEEP}", "nested too deeply"),
    "policy-oversized": ("policy.toml", "#" * (17 << 20), "larger than the limit"),
}


@pytest.fixture
def dry_run(tmp_path, devhook):
    shutil.copytree(REPO / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "host.json").write_text(json.dumps(six_adapters().snapshot(), indent=1))
    (tmp_path / "policy.toml").write_text('[rdma]\nissm = "never"\n')
    files = {"--state": "state.json", "--host": "host.json", "--policy": "policy.toml"}
    return lambda: devhook(
        "prestart", "--dry-run", *(f"{flag}={tmp_path / name}" for flag, name in files.items())
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_one_line_names_the_file_and_the_cause(dry_run, tmp_path, fault):
    name, text, cause = FAULTS[fault]
    (tmp_path / name).write_text(text, errors="surrogateescape")

    status, out, err = dry_run()

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"devhook: {tmp_path / name}: ") and cause in err and len(err) < 400


@pytest.mark.parametrize("name", ["state.json", "bundle/config.json", "policy.toml"])
def test_file_in_utf_16_is_named_as_such(dry_run, tmp_path, name):
    (tmp_path / name).write_text((tmp_path / name).read_text(), "utf-16")

    status, _, err = dry_run()

    assert status == 2 and name in err and "it is not in UTF-8" in err


def test_snapshot_that_powershell_saved_opens(dry_run, tmp_path):
    expected = dry_run()
    (tmp_path / "host.json").write_text((tmp_path / "host.json").read_text(), "utf-16", newline="\r\n")

    assert dry_run() == expected


def test_byte_order_marks_and_crlf_just_work(dry_run, tmp_path):
    expected = dry_run()
    for name in ("state.json", "bundle/config.json", "host.json", "policy.toml"):
        (tmp_path / name).write_text((tmp_path / name).read_text(), "utf-8-sig", newline="\r\n")

    assert dry_run() == expected and "umad4" in expected[1] and "issm4" not in expected[1]


def test_config_that_asks_for_nothing_is_not_looked_at_further(dry_run, tmp_path):
    (tmp_path / "bundle/config.json").write_text('{"process": {"env": null, "user": 5}, "linux": []}')
    (tmp_path / "policy.toml").write_text("broken")

    assert dry_run() == (0, "Nothing is requested.\n", "")


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["plan", "all"], "expected VAR=VALUE"),
        (["plan", "MELANOX_VISIBLE_DEVICES=0"], "none of these variables requests a device"),
        (["plan", "RDMA_VISIBLE_DEVICES=0", "--user=me"], "expected UID or UID:GID"),
        (["list", "--host=seven-adapters"], "nor one of the samples: six-adapters"),
        (["list", "--policy=/"], "/: Is a directory"),
        (["prestart", "--host=vgpu"], "go with --dry-run"),
        (["check", "--pid=-5"], "no such process"),
        (["metrics", "--listen=:x"], "expected PORT or HOST:PORT"),
        (["metrics", "--host=vgpu", "--textfile=/proc/none/x"], "/proc/none/x: No such file"),
    ],
)
def test_bad_usage(devhook, argv, said):
    status, _, err = devhook(*argv)

    assert status == 2 and said in err
