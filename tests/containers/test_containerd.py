"""`install containerd`, judged by containerd's own reading of the result. tests/kubernetes runs pods."""

import tomllib

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import SYSTEM_PATH
from tests.support.oci import Bundle, usable
from tests.support.tools import REPO, need_tool

CONFIG, SCRIPT = "/etc/containerd/config.toml", "/usr/local/libexec/devhook/containerd-runc"
CRI = 'plugins."io.containerd.grpc.v1.cri"'
TWO_RUNTIMES = f"""\
# Ours.
version = 2

[{CRI}]
  sandbox_image = "pause:9"
  [{CRI}.containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
    [{CRI}.containerd.runtimes.runc.options]
      BinaryName = ""
      SystemdCgroup = true  # Keep this.
  [{CRI}.containerd.runtimes.kata]
    runtime_type = "io.containerd.kata.v2"

[debug]
  level = "warn"

[{CRI}.containerd.runtimes.fast]
  runtime_type = "io.containerd.runc.v2"
  options = {{ BinaryName = "/usr/bin/crun" }}
"""
IMPORTING = 'version = 2\nimports = ["/etc/containerd/conf.d/*.toml"]\n'
CONFIGS = {
    "none": None,
    "empty": "",
    "version 1": '[plugins.cri]\nsandbox_image = "pause:9"\n',
    "other tables": f'version = 2\n[{CRI}.cni]\nbin_dir = "/usr/lib/cni"\n[debug]\nlevel = "warn"\n',
    "two runtimes": TWO_RUNTIMES,
    "Windows": TWO_RUNTIMES.replace("\n", "\r\n"),
    "v2 tables with no version": TWO_RUNTIMES.replace("version = 2", ""),
    "imported": IMPORTING,
    "imported with no version": IMPORTING,
    "imported thrice": IMPORTING,
    "replaced by an import": TWO_RUNTIMES.replace("version = 2\n", IMPORTING),
}
IMPORTS = {
    "imported": [TWO_RUNTIMES],
    "imported with no version": [TWO_RUNTIMES.replace("version = 2", "")],
    "imported thrice": [TWO_RUNTIMES] * 3,
    "replaced by an import": [f'version = 2\n[{CRI}.registry]\nconfig_path = "/etc/certs"\n'],
}


class Containerd:
    def __init__(self, machine):
        self.machine = machine
        programs = f"{machine.repo}/{need_tool('containerd/usr/bin').relative_to(REPO)}"
        self.env = {"PATH": f"{programs}:{SYSTEM_PATH}"}
        machine.run("rm", "-rf", "/etc/containerd", check=True)

    def devhook(self, *arguments, **options):
        return self.machine.devhook(*arguments, env=self.env, **options)

    def dump(self):
        verb = "dump" if self.machine.path(CONFIG).exists() else "default"
        return self.machine.run("containerd", "config", verb, env=self.env, check=True).stdout

    def settings(self):
        """Each runtime's BinaryName, and the CRI plugin's other settings."""
        cri = tomllib.loads(self.dump())["plugins"]["io.containerd.grpc.v1.cri"]
        runtimes = cri["containerd"].pop("runtimes")
        options = {name: runtime.get("options", {}) for name, runtime in runtimes.items()}
        binaries = {name: each.pop("BinaryName", "") for name, each in options.items()}
        return binaries, (cri, {name: {k: v for k, v in each.items() if v} for name, each in options.items()})

    def files(self):
        tops = (
            self.machine.path(top)
            for top in ("/etc/containerd", "/etc/devhook", "/usr/local/libexec/devhook")
        )
        return {path: path.read_bytes() for top in tops for path in top.rglob("*") if path.is_file()}


@pytest.fixture
def containerd(machine):
    return Containerd(machine)


@pytest.mark.parametrize("kind", CONFIGS)
def test_install_changes_only_the_binaries_and_uninstall_puts_back_every_byte(machine, containerd, kind):
    if CONFIGS[kind] is not None:
        machine.write(CONFIG, CONFIGS[kind], 0o640)
    for number, text in enumerate(IMPORTS.get(kind, ())):
        machine.write(f"/etc/containerd/conf.d/{number}.toml", text)
    files, (binaries, settings) = containerd.files(), containerd.settings()
    assert "does not go through" in containerd.devhook("doctor", "--engine=containerd").stdout
    assert "containerd" not in containerd.devhook("doctor").stdout.replace("install containerd", "")

    assert "restart containerd" in containerd.devhook("install", "containerd", check=True).stdout

    wired = {name: "" if name == "kata" else SCRIPT.replace("runc", name) for name in binaries}
    assert containerd.settings() == (wired, settings)
    assert "containerd: it calls the hook" in containerd.devhook("doctor").stdout
    assert containerd.devhook("install", "containerd", check=True).stdout == "nothing to change\n"
    containerd.devhook("uninstall", "containerd", check=True)
    assert containerd.files() == files


def test_each_script_calls_its_own_runtime_with_or_without_devhook(machine, containerd):
    machine.write(CONFIG, TWO_RUNTIMES)
    containerd.devhook("install", "containerd", check=True)
    bundle = Bundle(machine, **FIFTH)
    bundle.hooks, bundle.runtime[0] = {}, SCRIPT.replace("runc", "fast")

    assert [machine.run(each, "--version").stdout.split()[0] for each in (SCRIPT, bundle.runtime[0])] == [
        "runc",
        "crun",
    ]
    assert usable(bundle.run()) == FIFTH_NODES
    script = machine.path(bundle.runtime[0])
    script.write_text(script.read_text().replace("[ ! -e /", "[ ! -e /gone/"))
    assert usable(bundle.run()) == set()
    assert "/gone/" in containerd.devhook("doctor").stdout


def test_uninstall_keeps_what_others_have_changed_since(machine, containerd):
    machine.write(CONFIG, TWO_RUNTIMES)
    containerd.devhook("install", "containerd", check=True)
    machine.write(CONFIG, machine.path(CONFIG).read_text().replace("pause:9", "pause:10"))
    containerd.devhook("install", "containerd", check=True)
    machine.write(CONFIG, machine.path(CONFIG).read_text().replace('"warn"', '"info"'))

    containerd.devhook("uninstall", "containerd", check=True)

    expected = (
        TWO_RUNTIMES.replace("pause:9", "pause:10").replace('"warn"', '"info"').replace('= ""', '= "runc"')
    )
    assert list(containerd.files()) == [machine.path(CONFIG)]
    assert machine.path(CONFIG).read_text().split() == expected.split()


def test_edited_unit_of_the_monitor_is_not_taken_for_a_configuration(machine, containerd):
    unit = machine.path("/etc/systemd/system/devhook-monitor.service")
    unit.parent.mkdir(parents=True, exist_ok=True)
    containerd.devhook("install", "containerd", check=True)
    unit.write_text(f"{unit.read_text()}# Edited.\n")

    containerd.devhook("uninstall", "containerd", check=True)

    assert list(containerd.files()) == [machine.path(f"/etc/devhook/{unit.name}.saved")]


def test_uninstall_keeps_a_script_that_another_file_names(machine, containerd):
    machine.write(CONFIG, TWO_RUNTIMES.replace("version = 2\n", IMPORTING))
    containerd.devhook("install", "containerd", check=True)
    machine.write("/etc/containerd/conf.d/copy.toml", TWO_RUNTIMES.replace('= ""', f'= "{SCRIPT}"'))

    assert f"{SCRIPT} stays" in containerd.devhook("uninstall", "containerd", check=True).stdout

    assert machine.run(SCRIPT, "--version").stdout.startswith("runc")


def test_edit_that_containerd_cannot_read_is_undone(machine, containerd):
    machine.write(CONFIG, TWO_RUNTIMES)
    real = containerd.env["PATH"].partition(":")[0]
    fussy = f'#!/bin/sh\n! grep -q devhook {CONFIG} && exec {real}/containerd "$@"\n'
    machine.write("/srv/work/fussy/containerd", fussy, 0o755)
    containerd.env["PATH"] = f"/srv/work/fussy:{SYSTEM_PATH}"

    done = containerd.devhook("install", "containerd")

    assert (done.returncode, "was undone" in done.stderr) == (2, True), done.stderr
    assert containerd.files() == {machine.path(CONFIG): TWO_RUNTIMES.encode()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('disabled_plugins = ["cri"]\n', "CRI plugin is disabled"),
        ("version = [", "cannot read its configuration"),
    ],
)
def test_configuration_that_cannot_serve_pods_is_left_alone(machine, containerd, text, cause):
    machine.write(CONFIG, text)

    done = containerd.devhook("install", "containerd")

    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert containerd.files() == {machine.path(CONFIG): text.encode()}
