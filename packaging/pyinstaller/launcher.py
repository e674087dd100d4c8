"""The bundle's entry point. The script devhook-runtime calls it as `devhook runtime`."""

import os
import sys

from devhook.main import main, runtime_main

# The loader has read this by now, and programs that a library starts must not find our libraries.
# The probe's is the job's own.
if sys.argv[1:2] != ["probe"]:
    os.environ.pop("LD_LIBRARY_PATH", None)

if sys.argv[1:2] == ["runtime"]:
    del sys.argv[1]
    runtime_main()
main()
