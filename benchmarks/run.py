"""Compare demoreel with the loaders that people use today: print Markdown tables, and draw the chart.

Run this with a Python that has demoreel, torch, py-spy and opencv-python-headless. Datasets missing from DATA are
written first: 8 GB, and 16 GB more for --scale, which wants 16 GB of memory to spare. Packs take up to 7 GB there for
a while. The peers have environments of their own, which `tests/peers/run` creates. Add to them:

    .venv-lerobot/bin/python -m pip install scikit-image lancedb
    .venv-lerobot/bin/python -m pip install --no-deps lerobot-lancedb==0.3.1
    .venv-tensorflow/bin/python -m pip install scikit-image

Each figure is saved to the results file as it comes. Given a file that exists, a run measures only the workloads
that are unfinished in it, or those that you name; with none left, it just prints and draws.
"""

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

import chart
import gil
import report
from launch import HERE, LaunchError
from measure import Measurement
from prepare import prepare
from results import Results
from workloads import WORKLOADS, stay_offline


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="folder for the datasets")
    add("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    add("--lerobot-python", metavar="FILE", default=str(HERE.parent / ".venv-lerobot/bin/python"))
    add("--tensorflow-python", metavar="FILE", default=str(HERE.parent / ".venv-tensorflow/bin/python"))
    add("--wholearm", type=Path, metavar="FILE", help="the peer for scenes: wholearm.py of AirExo/act-in-the-wild")
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=3, help="length of each timed loop")
    add("--quick", action="store_true", help="leave out bare loops, threads, a cold cache and second peers")
    add("--scale", action="store_true", help="also time demoreel on ten times the episodes")
    add("--results", type=Path, metavar="FILE", help="default: a new file in DATA")
    add("--chart", type=Path, metavar="FILE", default=HERE.parent / "docs/benchmarks.svg")
    args = parser.parse_intermixed_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if args.rounds < 1 or not args.seconds > 0:
        parser.error("--rounds and --seconds must be above zero")
    if args.wholearm and not args.wholearm.is_file():
        parser.error(f"{args.wholearm} is not a file")
    for output in filter(None, (args.results, args.chart)):
        if not output.parent.is_dir():
            parser.error(f"{output.parent} is not a folder")
    return args


def main() -> int:
    args = arguments()
    results = Results(args.results or args.data / time.strftime("results-%Y%m%d-%H%M%S.json"))
    names = args.workloads or [name for name in WORKLOADS if not results.is_finished(name)]
    stay_offline()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the packs are removed
    if not gil.py_spy():
        print("py-spy is not installed, so the GIL's share will not be measured.", file=sys.stderr)
    try:
        prepare(names, args)
        print(f"Saving to {results.path}", file=sys.stderr)
        for name in names:
            with tempfile.TemporaryDirectory(prefix="scratch-", dir=args.data) as scratch:
                Measurement(name, args, results, Path(scratch)).run()
    except LaunchError as error:
        sys.exit(f"A dataset could not be written. {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    print(report.markdown(results))
    if unfinished := [name for name in names if not results.is_finished(name)]:
        print(f"No chart: {', '.join(unfinished)} did not finish. Add --results {results.path}", file=sys.stderr)
        return 1
    if picture := chart.svg(results):
        args.chart.write_text(picture)
        print(f"Drew {args.chart}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
