"""`make soak`: random starts on randomly faulted hosts, each judged by a model."""

import argparse
import itertools
import os
import random
import sys
import time

from .judge import FAILURES
from .run import WORKERS, soak
from .tally import Tally


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--starts", type=int, help="default: 1000, or as many as --minutes allows")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--only", type=int, metavar="NUMBER", help="replay this one start, and describe it")
    parser.add_argument("--workers", type=int, default=WORKERS)
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("The soak starts real containers on simulated hosts, and so needs root.")
    if options.only is not None:
        numbers = [options.only]
    elif options.minutes and not options.starts:
        numbers = itertools.count()
    else:
        numbers = range(options.starts or 1000)
    print(f"seed {options.seed}", flush=True)
    tally, began = Tally(), time.monotonic()
    for result in soak(options.seed, numbers, options.minutes and options.minutes * 60, options.workers):
        tally.add(result)
        if result.verdict in FAILURES or options.only is not None:
            print(result.story, flush=True)
        if tally.total["starts"] % 1000 == 0:
            print(f"{tally.total['starts']} starts so far", flush=True)
    starts, seconds = tally.total["starts"], time.monotonic() - began
    print(f"{tally}\nseed {options.seed}: {seconds:.0f} s, {60 * starts / seconds:.0f} starts a minute")
    sys.exit(any(tally.total[verdict] for verdict in FAILURES))


if __name__ == "__main__":
    main()
