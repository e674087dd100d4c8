"""The bundle's entry point: one executable, which is devhook-runtime when called by that name."""

import os
import sys

from devhook.main import main, runtime_main

# The loader has read this by now, and programs that a library starts must not find our libraries.
os.environ.pop("LD_LIBRARY_PATH", None)

if sys.argv[0].endswith("devhook-runtime"):
    runtime_main()
main()
