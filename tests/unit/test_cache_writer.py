"""Caches that devhook has added to, read back by the real ldconfig."""

import random
import shutil
import subprocess

import pytest

from devhook.linux.cache_writer import with_libraries
from devhook.linux.loader_formats import Damaged, cached_paths
from tests.support.driver import compiled
from tests.support.tools import need, need_root

ADDED = [(f"/driver/{name}", False) for name in ("libcuda.so.1", "libcuda.so", "liba.so.10", "libzz.so.1")]


def listed(cache, tmp_path):
    (tmp_path / "cache").write_bytes(cache)
    done = subprocess.run([need("ldconfig"), "-p", "-C", tmp_path / "cache"], capture_output=True, text=True)
    return [line.strip() for line in done.stdout.splitlines() if "=>" in line]


def library(root, path):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    name = path.rpartition("/")[2]
    (root / path).write_bytes(compiled("libcuda.c", "-shared", "-nostdlib", f"-Wl,-soname,{name}"))


def made_by_ldconfig(root, cache_format):
    subprocess.run([need("ldconfig"), "-r", root, "-c", cache_format, "/own", "/driver"], capture_output=True)
    return (root / "etc/ld.so.cache").read_bytes()


@pytest.fixture
def root(tmp_path):
    need_root()
    root = tmp_path / "root"
    (root / "etc").mkdir(parents=True)
    for path in ("liba.so.2", "libm2.so.1", "libmb.so.1", "glibc-hwcaps/x86-64-v2/liba.so.2"):
        library(root, f"own/{path}")
    return root


@pytest.mark.parametrize("cache_format", ["new", "compat", "old"])
def test_result_lists_what_ldconfig_itself_would_in_its_order(root, tmp_path, cache_format):
    ours = with_libraries(made_by_ldconfig(root, cache_format), ADDED)
    for path, _ in ADDED:
        library(root, path[1:])

    # In the combined format, ldconfig misreads its own names of hwcaps directories.
    theirs = made_by_ldconfig(root, "old" if cache_format == "old" else "new")
    assert listed(ours, tmp_path) == listed(theirs, tmp_path) != []
    assert with_libraries(ours, ADDED) is ours


def test_this_machines_cache_keeps_every_entry(tmp_path):
    shutil.copy("/etc/ld.so.cache", tmp_path / "old")
    old = (tmp_path / "old").read_bytes()

    after = listed(with_libraries(old, ADDED), tmp_path)

    assert [line for line in after if "/driver/" not in line] == listed(old, tmp_path)


def test_image_with_no_cache_gets_one():
    assert cached_paths(with_libraries(b"", ADDED), "libcuda.so.1") == ["/driver/libcuda.so.1"]


@pytest.mark.parametrize("cache_format", ["new", "compat", "old"])
def test_garbled_cache_is_added_to_or_called_damaged(root, cache_format):
    rng, sound, outcomes = random.Random(0), made_by_ldconfig(root, cache_format), set()
    for _ in range(3000):
        cache = bytearray(sound[: rng.randint(1, len(sound))] if rng.random() < 0.2 else sound)
        for _ in range(rng.randint(1, 6)):
            cache[rng.randrange(len(cache))] = rng.choice([0, 255, rng.randrange(256)])
        try:
            outcomes.add(b"/driver/libzz.so.1\0" in with_libraries(bytes(cache), ADDED))
        except Damaged:
            outcomes.add("damaged")

    assert outcomes == {True, "damaged"}
