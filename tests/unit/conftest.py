import json

import pytest
from hypothesis import HealthCheck, settings

from devhook import policy
from devhook.cli.parser import run

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_machine_policy(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(policy, "POLICY_PATH", str(tmp_path_factory.getbasetemp() / "policy.toml"))


@pytest.fixture
def devhook(capsys):
    """Runs a command in this process, and returns its status, output and errors."""

    def call(*arguments):
        return run(list(map(str, arguments))), *capsys.readouterr()

    return call


@pytest.fixture
def saved(tmp_path):
    def save(host):
        (tmp_path / "host.json").write_text(json.dumps(host.snapshot()))
        return f"--host={tmp_path}/host.json"

    return save
