# PyInstaller runs this as Python, with its own classes in scope.
import os
import runpy
import sys
import sysconfig
import zipfile

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

write_archive = runpy.run_path(f"{SPECPATH}/archive.py")["write_archive"]

UNUSED = [
    # structlog would import rich, and jsonschema its optional checkers, if the build machine had them.
    "rich",
    "setuptools",
    "pkg_resources",
    "twisted",
    "aiohttp",
    "django",
    "requests",
    "bz2",
    "lzma",
    "curses",
    "readline",
    "sqlite3",
    "tkinter",
    "unittest",
    "pydoc",
    "doctest",
    "pdb",
    "multiprocessing",
    "xmlrpc",
    "_uuid",
    "_decimal",
    "_hashlib",
    "_codecs_cn",
    "_codecs_hk",
    "_codecs_iso2022",
    "_codecs_jp",
    "_codecs_kr",
    "_codecs_tw",
    # Loading these takes longer than the little that a start asks of their Python equivalents.
    "_bisect",
    "_typing",
]

analysis = Analysis(
    ["importer.py", "launcher.py"],
    datas=collect_data_files("devhook.install"),
    hiddenimports=collect_submodules("devhook.cli"),
    excludes=UNUSED,
    optimize=2,
)

# pyudev and NVML must load the host's libraries, and the rest must be those built with this Python.
binaries = []
for name, source, kind in analysis.binaries:
    beside_python = os.path.join(sys.base_prefix, "lib", name)
    if not name.startswith(("libudev", "libnvidia")):
        binaries.append(
            (name, beside_python if kind == "BINARY" and os.path.isfile(beside_python) else source, kind)
        )

# Python reads this archive's whole index at every start, and unmarshals each module from it twice.
# Only codecs are needed before our own archive is open, and UTF-8 mode uses few of them.
# The rest, such as re, enum and collections, moves to ours.
CODECS = (
    "__init__",
    "aliases",
    "ascii",
    "idna",
    "latin_1",
    "punycode",
    "raw_unicode_escape",
    "unicode_escape",
    "utf_8",
    "utf_16",
    "utf_32",
)
base_library = next(source for name, source, _ in analysis.datas if name == "base_library.zip")
with zipfile.ZipFile(base_library) as archive:
    members = {name: archive.read(name) for name in archive.namelist()}
with zipfile.ZipFile(base_library, "w") as archive:
    for name, code in members.items():
        if not name.startswith("encodings/"):
            stem = name.removesuffix(".pyc")
            module = stem.removesuffix("/__init__").replace("/", ".")
            analysis.pure.append((module, f"{sysconfig.get_path('stdlib')}/{stem}.py", "PYMODULE-2"))
        elif name.removeprefix("encodings/").startswith(CODECS):
            archive.writestr(name, code)

# Each run-time hook imports its module at every start, which would undo the hook's lazy imports.
scripts = [script for script in analysis.scripts if not script[0].startswith("pyi_rth_")]

modules = os.path.join(workpath, "modules")
write_archive(modules, {name: source for name, source, _ in analysis.pure})
# The bootloader insists on an archive of PyInstaller's. Its dependencies are the importer that ours replaces.
empty = PYZ([])
empty.dependencies = []

executable = EXE(
    empty,
    scripts,
    [("X utf8", None, "OPTION"), ("O", None, "OPTION"), ("O", None, "OPTION")],
    exclude_binaries=True,
    name="devhook",
)
COLLECT(executable, binaries, analysis.datas, [("modules", modules, "DATA")], strip=True, name="devhook")
