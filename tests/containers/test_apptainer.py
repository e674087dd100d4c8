"""The real Apptainer, after `devhook install apptainer`."""

import os
import re

import pytest

from devhook.apptainer.command import WITH_VALUE
from devhook.samples import gpu_node
from devhook.samples.builder import SimulatedHost
from tests.support.apptainer import Apptainer
from tests.support.cases import FIFTH, FIFTH_ENTRIES, QUIET_POLICY
from tests.support.driver import install_libraries
from tests.support.machine import PROGRAM, USER
from tests.support.oci import PROBE, nodes, refusal, shown, usable
from tests.support.probed import LOG, TESTED, calls, furnish
from tests.support.tools import BUILD
from tests.support.waiting import eventually

packaged = pytest.mark.skipif(BUILD != "packaged", reason="only the packaged build runs inside an image")
OWN_NODES = {"uverbs4", "rdma_cm"}
EVERY_NODE = {"rdma_cm", *(f"uverbs{number}" for number in range(6))}
LAUNCHER = "/usr/local/bin/apptainer"


@pytest.fixture
def apptainer(machine):
    machine.set_policy(QUIET_POLICY)
    return Apptainer(machine)


def opening(done):
    return {name for name, result in nodes(done).items() if result == "opens"}


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("devhook")]


def program_of(machine):
    return machine.python if machine.build == "source" else PROGRAM


def leftovers(machine):
    return list(machine.path(f"/run/devhook-users/{USER}").glob("apptainer/*"))


@pytest.mark.parametrize("kind", ["sandbox", "sif"])
@pytest.mark.parametrize(
    "options",
    ["", "--contain", "-C", "--compat", "--nv --rocm", "--fakeroot", "--underlay", "--no-mount=proc"],
)
def test_job_sees_and_opens_only_its_adapter(apptainer, kind, options):
    image = apptainer.sif() if kind == "sif" else None
    before = apptainer.machine.state()

    done = apptainer.exec(*options.split(), image=image, **FIFTH)

    assert (usable(done), shown(done), said(done)) == (OWN_NODES, FIFTH_ENTRIES, [])
    assert apptainer.machine.state() == before and not leftovers(apptainer.machine)


def test_run_shell_and_the_other_name_are_served_too(apptainer):
    apptainer.machine.write(f"{apptainer.sandbox}/.singularity.d/runscript", f"#!/bin/sh\n{PROBE}", 0o755)
    image = apptainer.sif()

    for argv in (["apptainer", "run", image], ["singularity", "-q", "shell", "-s", "/bin/sh", image]):
        assert usable(apptainer.call(*argv, stdin=PROBE, **FIFTH)) == OWN_NODES


def test_root_is_served_without_a_user_namespace(apptainer):
    done = apptainer.exec("--no-privs", script=f"cat /proc/self/uid_map; {PROBE}", user=None, **FIFTH)

    assert usable(done) == OWN_NODES | {"umad4", "issm4"} and "4294967295" in done.stdout


def test_instance_keeps_the_devices_that_it_was_started_with(apptainer):
    started = apptainer.call("apptainer", "instance", "start", apptainer.sandbox, "one", **FIFTH)
    try:
        assert started.returncode == 0, started.stderr
        done = apptainer.exec(image="instance://one", MELLANOX_VISIBLE_DEVICES="all")
        assert usable(done) == OWN_NODES
    finally:
        apptainer.call("apptainer", "instance", "stop", "--force", "one")


@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--env", "A=1,MELLANOX_VISIBLE_DEVICES=mlx5_4"], {}),
        (["--env=MELLANOX_VISIBLE_DEVICES=4"], {"MELLANOX_VISIBLE_DEVICES": "0"}),
        (["-ecB/tmp:/mnt", "--env-file", "/srv/work/job.env"], {}),
        (["--env", "MELLANOX_VISIBLE_DEVICES=$(echo 4)"], {}),
        (["--env-file", "../job.env"], {"MELLANOX_VISIBLE_DEVICES": "0"}),
        (["--contain", "--bind=/dev/infiniband"], FIFTH),
        ([], {"APPTAINER_ENV_FILE": "/srv/work/job.env"}),
        (["--cleanenv"], {"APPTAINERENV_RDMA_VISIBLE_DEVICES": "mlx5_4"}),
        ([], {"APPTAINER_CONTAIN": "1", **FIFTH}),
    ],
)
def test_each_way_to_set_a_variable_asks(apptainer, options, env):
    apptainer.machine.write("/srv/work/job.env", '# adapters\nexport MELLANOX_VISIBLE_DEVICES="4"\n')

    assert usable(apptainer.exec(*options, **env)) == OWN_NODES


@pytest.mark.parametrize("options", ["", "--contain", "--writable"])
def test_missing_node_refuses_and_why_shows_it(apptainer, options):
    apptainer.machine.path("/dev/infiniband/uverbs4").unlink()

    assert "uverbs4 is missing" in refusal(apptainer.exec(*options.split(), **FIFTH))
    assert "uverbs4 is missing" in apptainer.machine.devhook("why", "sandbox", user=USER).stdout


def test_what_only_the_finished_container_shows_refuses_too(apptainer):
    done = apptainer.exec("--no-mount=dev", **FIFTH)

    assert "uverbs4 is missing in the container" in refusal(done)
    assert not leftovers(apptainer.machine)


def test_image_is_checked_with_its_own_variables_and_the_users_mounts(apptainer):
    machine = apptainer.machine
    machine.set_policy('checks.memlock = "ignore"\n')
    machine.write(f"{apptainer.sandbox}/.singularity.d/env/90-environment.sh", "export NCCL_IB_DISABLE=1\n")

    warnings = "\n".join(said(apptainer.exec(image=apptainer.sif(), **FIFTH)))

    assert "NCCL_IB_DISABLE" in warnings and "no libibverbs" in warnings
    assert "no libibverbs" in refusal(apptainer.exec(DEVHOOK_STRICT="1", **FIFTH))


def test_images_own_variable_asks_for_nothing(apptainer):
    script = "export MELLANOX_VISIBLE_DEVICES=99\n"
    apptainer.machine.write(f"{apptainer.sandbox}/.singularity.d/env/90-environment.sh", script)

    assert opening(apptainer.exec()) == opening(apptainer.exec(UCX_NET_DEVICES="mlx5_0:1")) == EVERY_NODE
    assert usable(apptainer.exec(**FIFTH)) == OWN_NODES


def test_policys_default_hides_the_adapter_that_would_not_open(apptainer):
    apptainer.machine.set_policy(f'{QUIET_POLICY}[defaults]\nMELLANOX_VISIBLE_DEVICES = "none"\n')

    apptainer.machine.path("/dev/infiniband/uverbs4").chmod(0o600)

    done = apptainer.exec()

    assert opening(done) == EVERY_NODE - {"uverbs4"} and {"mlx5_3", "mlx5_4"} & shown(done) == {"mlx5_3"}


def test_command_that_asks_for_no_device_runs_no_devhook(apptainer):
    apptainer.machine.write(program_of(apptainer.machine), "#!/bin/sh\necho devhook ran >&2; exit 1\n", 0o755)
    apptainer.machine.write("/srv/work/job.env", "A=1\n")

    assert opening(apptainer.exec("--env-file=/srv/work/job.env")) == EVERY_NODE
    assert "apptainer version" in apptainer.call("apptainer", "--version", **FIFTH).stdout
    assert "devhook ran" in refusal(apptainer.exec(**FIFTH))


@pytest.mark.parametrize("scripts", ["usual", "none"])
def test_job_starts_as_it_would_without_devhook(apptainer, scripts):
    image = apptainer.sandbox if scripts == "usual" else apptainer.machine.image("bare")
    script = (
        'printf "<%s>" "$@"; cat; umask; ls /proc/self/fd; grep -E "^(Sig[BI]|Cap|NoNew)" /proc/self/status; '
        "/bin/busybox tr '\\0' '\\n' </proc/$$/environ | /bin/busybox sort; exit 7"
    )
    words = ["a  b", "it's", '"$(x)"', "*", "", "two\nlines\n", "--nv"]
    argv = ["exec", "-B", "/tmp:/mnt", "--env=A=b", image, "sh", "-c", script, "sh", *words]
    env = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": "/none", "PYTHONHOME": "/none", "TWO": "a\nb", **FIFTH}
    env |= {"BASH_FUNC_module%%": "() { :; }", "a.b": "1", "SHLVL": "2", "BASH_ENV": "/srv/work/noisy"}
    apptainer.machine.write("/srv/work/noisy", "echo noise\n")

    ours, theirs = (
        apptainer.call(program, *argv, stdin="typed", **env) for program in (LAUNCHER, "/usr/bin/apptainer")
    )

    def lines(done):
        return [line for line in done.stdout.splitlines() if not re.match(r"(\w+_COMMAND|_)=", line)]

    assert (ours.returncode, lines(ours), ours.stderr) == (7, lines(theirs), theirs.stderr)
    assert {"A=b", "a.b=1"} <= set(lines(ours))


@pytest.mark.parametrize("setuid", [False, True], ids=["userns", "setuid"])
@pytest.mark.parametrize("line", ["IFS=:", "set -aeu", "alias echo='echo -n' read=true"])
def test_what_an_images_script_does_to_the_shell_changes_nothing(apptainer, line, setuid):
    if setuid:
        apptainer.make_setuid()
    apptainer.machine.write(
        f"{apptainer.sandbox}/.singularity.d/env/zzz.sh", f"export NCCL_IB_DISABLE=1; {line}"
    )

    done = apptainer.exec("-B", "/tmp:/a b", script="echo $APPTAINER_BIND$talk$word", **FIFTH)

    assert done.stdout == "/a b\n" and "NCCL_IB_DISABLE" in done.stderr


def test_job_is_still_checked_with_nowhere_to_keep_records(apptainer):
    for directory in ("/run/devhook-users", "/tmp", f"/run/user/{USER}"):
        apptainer.machine.path(directory).chmod(0o555)

    done = apptainer.exec(NCCL_IB_DISABLE="1", **FIFTH)

    assert "uverbs4" in opening(done) and "NCCL_IB_DISABLE" in done.stderr


def test_nested_apptainer_is_not_told_to_mount_devhooks_files(apptainer):
    done = apptainer.exec("--contain", script="echo $APPTAINER_BIND,$SINGULARITY_BIND", **FIFTH)

    assert done.stdout == ",\n"


def test_start_that_is_killed_half_way_leaves_nothing(apptainer):
    machine = apptainer.machine
    machine.write("/srv/work/slow/apptainer", "#!/bin/sh\necho pulling; exec sleep 60\n", 0o755)
    env = apptainer.env | FIFTH | {"PATH": "/usr/local/bin:/srv/work/slow:/usr/bin"}
    job = machine.spawn(*apptainer.command(), user=USER, env=env)
    assert job.stdout.readline() == "pulling\n" and leftovers(machine)

    job.kill()

    assert job.stdout.read() == "" and not leftovers(machine)


def test_apptainers_own_failure_leaves_nothing(apptainer):
    done = apptainer.exec(image="/srv/work/absent.sif", **FIFTH)

    assert (done.returncode, said(done)) == (255, []) and not leftovers(apptainer.machine)


@pytest.mark.parametrize("setuid", [False, True], ids=["userns", "setuid"])
@pytest.mark.parametrize("options", ["", "-C"])
def test_ps_lists_the_container_while_it_runs(apptainer, setuid, options):
    machine = apptainer.machine
    if setuid:
        apptainer.make_setuid()
    argv = apptainer.command(*options.split(), script="echo up; cat")
    job = machine.spawn(*argv, user=USER, env=apptainer.env | FIFTH)
    assert job.stdout.readline() == "up\n"

    for asker in (USER, None):
        assert re.search(r"sandbox.*mlx5_4", machine.devhook("ps", user=asker).stdout)
    job.stdin.close()
    eventually(lambda: not machine.json("ps")["containers"], "the container to end")


def test_setuid_stays_setuid_and_is_still_checked(apptainer):
    machine = apptainer.machine
    apptainer.make_setuid()
    machine.set_policy('checks.memlock = "ignore"\n')

    done = apptainer.exec(script=f"cat /proc/self/uid_map; {PROBE}", image=apptainer.sif(), **FIFTH)

    assert "4294967295" in done.stdout and opening(done) == EVERY_NODE
    assert "no libibverbs" in done.stderr
    assert usable(apptainer.exec("--contain", **FIFTH)) == OWN_NODES
    assert shown(apptainer.exec("--userns", **FIFTH)) == FIFTH_ENTRIES
    machine.path("/dev/infiniband/rdma_cm").unlink()
    assert "rdma_cm is missing" in refusal(apptainer.exec(**FIFTH))


def test_setuid_image_with_no_shell_starts_with_its_settings_checked(apptainer):
    apptainer.make_setuid()
    apptainer.machine.path(f"{apptainer.sandbox}/bin/sh").unlink()

    done = apptainer.call("apptainer", "exec", apptainer.sandbox, "echo", "ran", NCCL_IB_DISABLE="1", **FIFTH)

    assert done.stdout == "ran\n" and "NCCL_IB_DISABLE" in done.stderr


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"mount dev": "minimal"}, [], OWN_NODES),
        ({"user bind control": "no"}, [], EVERY_NODE),
        ({"user bind control": "no"}, ["--contain"], OWN_NODES),
        ({"enable overlay": "no", "enable underlay": "no"}, ["--no-home"], EVERY_NODE),
        ({}, ["--writable", "--no-home"], EVERY_NODE),
        ({}, ["--contain", "--bind=/dev/infiniband/uverbs4"], OWN_NODES),
        ({}, ["--contain", "--bind", "/dev"], OWN_NODES),
    ],
)
def test_sites_settings_draw_no_new_word_from_apptainer(apptainer, settings, options, expected):
    apptainer.configure(**settings)

    done, plain = apptainer.exec(*options, **FIFTH), apptainer.exec(*options)

    assert (opening(done), done.stderr) == (expected, plain.stderr)


@pytest.fixture
def with_gpus(simulate):
    machine = simulate(gpu_node())
    machine.set_policy(QUIET_POLICY)
    install_libraries(machine)
    machine.write("/etc/ld.so.conf.d/driver.conf", "/usr/lib64\n")
    machine.run("ldconfig", check=True)
    return Apptainer(machine)


@pytest.mark.parametrize("contain", [[], ["--contain"]])
@pytest.mark.parametrize(
    ("options", "env"),
    [
        (["--nv"], {}),
        (["--nv"], {"NVIDIA_VISIBLE_DEVICES": "void"}),
        ([], {"APPTAINER_NV": "1"}),
        (["--nv=false"], {"NVIDIA_VISIBLE_DEVICES": "1"}),
        (["--env=NVIDIA_VISIBLE_DEVICES=$(echo 1)"], {}),
    ],
)
def test_gpus_come_whole_or_not_at_all(with_gpus, contain, options, env):
    script = f"ls /.singularity.d/libs; {PROBE}"
    # Apptainer has never heeded this.
    env = {"NVIDIA_REQUIRE_CUDA": "cuda>=99", **env}

    done = with_gpus.exec(*contain, *options, script=script, **env)

    assert {"nvidia1", "nvidiactl", "nvidia-uvm"} <= opening(done)
    assert "libcuda.so.1" in done.stdout and not said(done)
    with_gpus.machine.path("/dev/nvidia-uvm").unlink()
    assert "nvidia-uvm is missing" in refusal(with_gpus.exec(*contain, *options, **env))


def test_driver_that_apptainer_does_not_find_is_named(with_gpus):
    with_gpus.machine.run("sh", "-c", "rm /usr/lib64/libcuda.so*; ldconfig", check=True)

    assert "found no libcuda.so.1" in refusal(with_gpus.exec(NVIDIA_VISIBLE_DEVICES="1"))
    assert ["found no libcuda.so.1" in line for line in said(with_gpus.exec("--nv"))] == [True]


def test_node_that_is_made_on_demand_is_made_first(with_gpus):
    machine = with_gpus.machine
    machine.path("/dev/nvidia-uvm").rename(machine.path("/dev/spare"))
    machine.path("/dev").chmod(0o777)
    machine.write("/usr/bin/nvidia-modprobe", "#!/bin/sh\nmv /dev/spare /dev/nvidia-uvm\n", 0o755)

    assert "nvidia-uvm" in opening(with_gpus.exec("--nv"))


def test_auto_follows_the_gpu(with_gpus):
    done = with_gpus.exec("--nv", NVIDIA_VISIBLE_DEVICES="3", MELLANOX_VISIBLE_DEVICES="auto")

    assert {name for name in opening(done) if name.startswith("uverbs")} == {"uverbs1"}


@pytest.mark.parametrize("contain", [[], ["--contain"]])
@pytest.mark.parametrize(("options", "env"), [(["--rocm"], {}), ([], {"AMD_VISIBLE_DEVICES": "0"})])
def test_amd_gpus_come_whole_or_not_at_all(simulate, contain, options, env):
    host = SimulatedHost()
    host.amd_gpu("0000:05:00.0")
    apptainer = Apptainer(machine := simulate(host))
    machine.run("chmod", "-R", "a+rw", "/dev/kfd", "/dev/dri", check=True)

    done = apptainer.exec(*contain, *options, **env)

    assert {"kfd", "dri/renderD128"} <= opening(done) and not said(done) and "already" not in done.stderr
    machine.path("/dev/kfd").unlink()
    assert "kfd is missing" in refusal(apptainer.exec(*contain, *options, **env))


@packaged
@pytest.mark.parametrize("mode", ["", "-C", "setuid"])
def test_test_runs_inside_and_its_failure_refuses(apptainer, mode):
    machine = apptainer.machine
    furnish(machine, apptainer.sandbox)
    if mode == "setuid":
        apptainer.make_setuid()
    options = ["-B", f"{apptainer.sandbox}/log:/log", f"--env=STAND_IN_LOG={LOG}", *[mode] * (mode == "-C")]
    # Outside a user namespace, Apptainer mounts the real sysfs.
    options += ["-B", "/sys/class,/sys/devices"] * (mode == "setuid")

    done = apptainer.exec(*options, script="ls /.singularity.d/devhook; echo ran", **FIFTH, **TESTED)

    assert (done.stdout, said(done)) == ("ran\n", []) and "open mlx5_4" in calls(machine, apptainer.sandbox)
    failed = apptainer.exec(*options, "--env=STAND_IN=fail", **FIFTH, **TESTED)
    assert "mlx5_4 failed its test" in refusal(failed)


def test_test_that_cannot_run_says_so(apptainer):
    done = apptainer.exec("--writable", "--no-home", **FIFTH, **TESTED)

    assert "it was not tested: Apptainer lets devhook add nothing" in done.stderr


def test_every_option_that_takes_a_value_is_known_to(apptainer):
    helps = (apptainer.call("apptainer", *action.split(), "--help") for action in ("exec", "run", "shell"))
    options = re.findall(r"(?m)^ {2}(?:-\w,| {3}) --([\w-]+)( [a-z]\w+)?  ", "".join(h.stdout for h in helps))

    assert len(options) > 150 and [name for name, kind in options if (name in WITH_VALUE) != bool(kind)] == []


def test_install_doctor_and_uninstall(machine):
    Apptainer(machine, install=False)

    def doctor():
        return machine.devhook("doctor", "--engine=apptainer")

    assert doctor().returncode == 1 and "try: devhook install apptainer" in doctor().stdout
    assert "wrote /usr/local/bin/singularity" in machine.devhook("install", "apptainer", check=True).stdout
    assert doctor().returncode == 0 and "warning" not in doctor().stdout
    assert machine.devhook("doctor", "--engine=apptainer", env={"PATH": "/sbin:/bin"}).returncode == 0
    machine.write(LAUNCHER, machine.path(LAUNCHER).read_text().replace("DEVHOOK_TEST", "OLD"), 0o755)
    assert "another version's" in doctor().stdout
    machine.devhook("install", check=True)
    assert "warning" not in doctor().stdout
    machine.devhook("uninstall", "apptainer", check=True)
    assert not os.path.lexists(machine.path(LAUNCHER)) and doctor().returncode == 1


def test_apptainer_in_usr_local_is_never_replaced(machine):
    apptainer = Apptainer(machine, install=False)
    machine.path("/usr/bin/apptainer").rename(machine.path(LAUNCHER))
    path = {"PATH": "/srv/work/front/bin:/usr/local/bin:/usr/bin"}

    assert "choose a --prefix" in machine.devhook("install", "apptainer").stderr
    machine.devhook("install", "apptainer", "--prefix=/srv/work/front", env=path, check=True)

    assert usable(apptainer.exec(**path, **FIFTH)) == OWN_NODES
    assert "with no script of devhook's before it" in machine.devhook("doctor", "--engine=apptainer").stdout
    assert "wrote" not in machine.devhook("install", env=path, check=True).stdout


def test_launcher_passes_on_to_the_next_in_path_and_outlives_devhook(apptainer):
    machine = apptainer.machine
    machine.write("/srv/work/mine/apptainer", "#!/bin/sh\necho mine\n", 0o755)

    assert apptainer.exec(PATH="/usr/local/bin:/srv/work/mine:/usr/bin").stdout == "mine\n"
    machine.path(program_of(machine)).unlink()
    assert opening(apptainer.exec(**FIFTH)) == EVERY_NODE


@pytest.mark.parametrize("user", [None, USER], ids=["root", "user"])
def test_plan_checks_a_packed_image_as_it_does_the_directory(apptainer, user):
    machine = apptainer.machine
    machine.set_policy('checks.memlock = "ignore"\n')
    machine.write(f"{apptainer.sandbox}/usr/lib/libibverbs.so.1", "not a library")
    machine.run("mksquashfs", apptainer.sandbox, "/srv/work/image.sqsh", check=True)
    images, before = (apptainer.sandbox, "/srv/work/image.sqsh", apptainer.sif()), machine.state()

    plans = [
        machine.devhook("plan", "RDMA_VISIBLE_DEVICES=0", f"--rootfs={each}", user=user) for each in images
    ]

    assert "libibverbs.so.1" in plans[0].stdout
    assert [(plan.stdout, plan.stderr) for plan in plans] == [(plans[0].stdout, "")] * 3
    assert machine.state() == before


@pytest.mark.parametrize(
    ("cut", "text"), [(0, "not a directory, nor"), (100, "not a directory, nor"), (-5000, "cannot mount it")]
)
def test_plan_names_a_packed_image_that_it_cannot_read(apptainer, cut, text):
    machine = apptainer.machine
    machine.write("/srv/work/cut.sif", machine.path(apptainer.sif()).read_bytes()[:cut])

    done = machine.devhook("plan", "RDMA_VISIBLE_DEVICES=0", "--rootfs=/srv/work/cut.sif")

    assert done.returncode == 2 and "cut.sif" in done.stderr and text in done.stderr
