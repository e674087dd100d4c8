"""Prints the licences of all that the bundle carries, which most of them require to go with it."""

import json
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

BUILD_ONLY = {"pip", "setuptools", "altgraph", "packaging", "pyinstaller-hooks-contrib"}

for package in sorted(distributions(), key=lambda package: package.name.lower()):
    if package.name.replace("_", "-") not in BUILD_ONLY:
        licence = str(
            package.metadata.json.get("license_expression") or package.metadata.json.get("license", "?")
        )
        print(f"==== {package.name} {package.version}: {licence.splitlines()[0]}\n")
        for file in package.files or ():
            if ".dist-info/" in str(file) and file.name.upper().startswith(("LICENSE", "COPYING", "NOTICE")):
                print(file.read_text())

print(f"==== Python {sys.version.split()[0]}\n")
print(Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text())

bundled = {path.name for path in Path(sys.argv[1], "_internal").glob("*.so*")}
for record in sorted(Path(sys.base_prefix).glob("conda-meta/*.json")):
    library = json.loads(record.read_text())
    if library["name"] != "python" and bundled & {Path(file).name for file in library["files"]}:
        print(f"==== {library['name']} {library['version']}, from conda-forge: {library.get('license')}\n")
        for text in sorted(Path(library.get("extracted_package_dir", "/none"), "info/licenses").glob("*")):
            print(text.read_text(errors="replace") if text.is_file() else "")
