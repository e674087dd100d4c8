"""Snapshots that would take more memory than there is."""

import json
import subprocess
import sys

import pytest

CASES = {
    "longer than the 4096 bytes of any real path": lambda: ["/a" * 100_000],
    "too large for the memory": lambda: [f"/{number}" + "/a" * 2000 for number in range(400)],
}


@pytest.mark.parametrize("reason", CASES)
def test_one_line_says_why(tmp_path, reason):
    file = tmp_path / "host.json"
    file.write_text(
        json.dumps({"format": 1, "files": dict.fromkeys(CASES[reason](), ""), "links": {}, "nodes": {}})
    )
    argv = ["prlimit", f"--as={512 << 20}", sys.executable, "-I", "-m", "devhook", "list", f"--host={file}"]

    done = subprocess.run(argv, capture_output=True, text=True)

    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and reason in line and len(line) < 300
