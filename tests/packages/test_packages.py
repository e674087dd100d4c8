"""Each package, installed into a clean root: RHEL 8's glibc and busybox, and no Python."""

import json
import subprocess

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import Machine
from tests.support.oci import Bundle, refusal, usable
from tests.support.podman import HOOK_FILE
from tests.support.tools import REPO, need, need_tool

ROOT = "/srv/work/root"
STOCK = "/etc/enroot/hooks.d/99-mellanox.sh"
DOCKERS = "/etc/docker/daemon.json"
DPKG = ["dpkg", f"--root={ROOT}", "--force-depends", "--log=/dev/null"]
RPM = ["rpm", f"--root={ROOT}", "--nodeps"]
# The package, and the commands that install or upgrade it, and remove it.
FORMATS = {
    "deb": ("devhook_*.deb", [*DPKG, "--install"], [*DPKG, "--remove", "devhook"]),
    "rpm": ("devhook-*.rpm", [*RPM, "--upgrade", "--replacepkgs"], [*RPM, "--erase", "devhook"]),
}

# Sites' configurations and scripts name these, as release f2fdf93 installed them.
STABLE_PATHS = (
    "/usr/bin/devhook",
    "/usr/bin/devhook-runtime",
    "/usr/lib/devhook/devhook",
    "/usr/lib/devhook/devhook-runtime",
    "/usr/libexec/devhook/oci-hook",
    "/usr/libexec/devhook/enroot-hook",
    "/usr/libexec/devhook/unwire",
    "/usr/share/containers/oci/hooks.d/zz-devhook.json",
    "/usr/share/devhook/policy.toml",
    "/usr/share/bash-completion/completions/devhook",
    "/usr/share/man/man1/devhook.1.gz",
    "/usr/share/man/man1/devhook-runtime.1.gz",
    "/etc/devhook",
    "/etc/enroot/hooks.d/99-devhook.sh",
)


class CleanRoot(Machine):
    repo = "/srv/repo"

    def __init__(self, outer):
        super().__init__("/tmp")
        self.outer, self.root = outer, outer.path(ROOT)
        sysroot = f"{self.repo}/{need_tool('el8/*/sysroot').relative_to(REPO)}"
        script = f"""
            mkdir {ROOT}; mount -t tmpfs root {ROOT}; cd {ROOT}
            mkdir -p bin etc lib64 old run tmp var/lib/dpkg
            cp -a {sysroot}/lib64/*.so* lib64/; ln -s lib64 lib
            cp {self.repo}/.tools/current/lib/libseccomp.so.2 lib64/  # For runc.
            cp {need("busybox")} bin/; chroot . /bin/busybox --install -s /bin
            for path in /dev /proc /sys {self.repo}; do mkdir -p .$path; mount --rbind $path .$path; done
        """
        outer.run("sh", "-ec", script, check=True)

    def command(self, argv, user=None, env=None, cwd="/"):
        pivot = 'pivot_root . old && cd / && PATH=/usr/bin:/bin exec "$@"'
        return self.outer.command(["unshare", "--mount", "sh", "-c", pivot, "sh", *argv], cwd=ROOT)


@pytest.mark.parametrize("kind", FORMATS)
def test_life_of_a_package(simulate, built, kind):
    pattern, install, remove = FORMATS[kind]
    machine = simulate()
    install = [*install, f"{machine.repo}/dist/{built(pattern).name}"]
    root = CleanRoot(machine)
    root.write(STOCK, "#!/bin/sh\n# A stand-in for the stock hook.\n", 0o755)
    machine.run(*install, check=True)

    def start(**env):
        bundle = Bundle(root, "current-runc", **env)
        bundle.hooks = {"prestart": [json.loads(root.path(HOOK_FILE).read_text())["hook"]]}
        return bundle.run()

    assert usable(start(**FIFTH)) == FIFTH_NODES
    assert usable(start()) == set()
    assert root.run("devhook-runtime", "--devhook-runtime=/bin/echo", "list").stdout == "list\n"
    unit = root.path("/usr/lib/systemd/system/multi-user.target.wants/devhook-monitor.service").read_text()
    root.run(*unit.partition("ExecStart=")[2].partition("\n")[0].split(), "--once", check=True)
    assert root.path("/run/devhook-users").stat().st_mode & 0o7777 == 0o1777
    assert root.run("devhook", "install", "crio").stdout == "nothing to change\n"
    assert root.run("devhook", "install", "enroot").stdout == f"wrote {STOCK}\n"
    root.write(DOCKERS, "{ }")
    root.run("devhook", "install", "docker", check=True)
    root.run("rm", "/usr/local/libexec/devhook/docker-runc", check=True)
    root.run("devhook", "cdi", "--output=/etc/cdi", check=True)
    root.set_policy('deny = ["mlx5_4"]\n')

    root.path("/etc/devhook/installed.json").chmod(0o644)
    machine.run(*install, check=True)
    assert root.path("/etc/devhook/installed.json").stat().st_mode & 0o777 == 0o600
    assert "policy denies it" in refusal(start(**FIFTH))
    assert (
        root.run("devhook", "doctor", "--engine=enroot", "--engine=crio", "--engine=docker").returncode == 0
    )

    root.write("/usr/sbin/slurmd", "#!/bin/sh\n", 0o755)
    root.write("/etc/slurm/slurm.conf", "Prolog=/usr/libexec/devhook/slurm-prolog\n")
    stopped = machine.run(*remove)
    assert (
        stopped.returncode and "Prolog=/usr/libexec/devhook/slurm-prolog" in stopped.stdout + stopped.stderr
    )
    assert root.run("devhook", "doctor", "--engine=enroot").returncode == 0
    root.run("rm", "/usr/sbin/slurmd", "/etc/slurm/slurm.conf", check=True)

    machine.run(*remove, check=True)
    left = root.run("find", "/etc", "/usr", "!", "-type", "d").stdout.split()
    assert sorted(left) == ["/etc/devhook/policy.toml", DOCKERS, STOCK]
    assert root.path(DOCKERS).read_text() == "{ }"
    assert "mlx5_4" in root.path("/etc/devhook/policy.toml").read_text()
    assert "stand-in" in root.path(STOCK).read_text()


def output_of(*argv):
    done = subprocess.run([need(argv[0]), *argv[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("kind", "lister"), [("deb", ["dpkg-deb", "--contents"]), ("rpm", ["rpm", "-qlp"])])
def test_package_keeps_the_releases_paths(built, kind, lister):
    listed = {word.strip("./") for word in output_of(*lister, built(FORMATS[kind][0])).split()}

    assert [path for path in STABLE_PATHS if path.strip("/") not in listed] == []


def test_apt_can_meet_the_debs_dependencies(built):
    assert "Inst devhook" in output_of(
        "apt-get", "install", "--simulate", "--reinstall", built("devhook_*.deb")
    )


def test_lintian_shows_nothing_unexplained(built):
    assert output_of("lintian", "--fail-on=error,warning", built("devhook_*.deb")) == ""


def test_rpmlint_shows_nothing_unexplained(built):
    report = output_of("rpmlint", "--config", REPO / "packaging/rpm/rpmlint.toml", built("devhook-*.rpm"))

    assert " 0 errors, 0 warnings" in report
