"""Fuzz the parsers under a cap on memory and time. A trial's number is its seed, so --first repeats a failure."""

import argparse
import faulthandler
import os
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

MEMORY_BYTES = 1 << 30  # on top of what the imports take
SLOW_SECONDS = 1
HUNG_SECONDS = 30


def cap_memory():
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + MEMORY_BYTES,) * 2)


def fuzz(name, trials, seconds):
    """Print the first trial to fail at each place in the code, and return how many places there are."""
    places, count, end = set(), 0, time.process_time() + seconds
    for number, run in trials:
        if (started := time.process_time()) > end:
            break
        count += 1
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        try:
            run()
            assert time.process_time() - started < SLOW_SECONDS, "too slow"
        except Exception as error:
            place = type(error), traceback.extract_tb(error.__traceback__)[-1][:2]
            if place not in places:
                places.add(place)
                print(f"{name}, trial {number}:\n", *traceback.format_exception(error, limit=-4), flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(f"{name}: {count:,} trials, {len(places)} kinds of failure", flush=True)
    return len(places)


def main():
    sys.path[0] = str(Path(__file__).parents[1])
    from fuzz.targets import TARGETS, trials

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=float, default=40, help="of CPU time for each target")
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    arguments = parser.parse_args()
    os.environ["DEMOREEL_CACHE"] = os.devnull  # writing each trial's index would take most of the time
    faulthandler.enable()
    cap_memory()
    failures = 0
    for name in arguments.targets:
        with tempfile.TemporaryDirectory() as folder:
            failures += fuzz(name, trials(name, Path(folder), arguments.first), arguments.seconds)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
