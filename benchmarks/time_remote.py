"""Time shuffled epochs over a remote JPEG pack of the `lerobot` workload, and count what `info` moves.

The server is one of the tests', on loopback, so it shares the cores. Each measurement is a fresh process with an empty
cache. `--service s3` needs SeaweedFS's `weed` on the PATH.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import disk
import launch
import timing
from time_demoreel import SAMPLES
from workloads import WORKLOADS

import demoreel as dr

sys.path.append(str(launch.HERE.parent / "tests"))
from builders.servers.gcs import gcs_server
from builders.servers.hub import hub_server
from builders.servers.isolation import isolated_environment
from builders.servers.s3 import s3_server
from builders.servers.store import Store
from builders.servers.web import web_server

SERVERS = {"s3": s3_server, "web": web_server, "gcs": gcs_server, "hub": hub_server}
WORKLOAD = WORKLOADS["lerobot"]
PATIENCE_SECONDS = 600


def time_epochs(location: str) -> None:
    """An epoch runs from asking for its first batch to getting its last. Opening includes the client's imports."""
    start = time.perf_counter()
    loader = dr.Loader(SAMPLES["lerobot"](location, False), WORKLOAD.batch_size, shuffle=True, seed=0, drop_last=True)
    figures = {"open_s": time.perf_counter() - start}
    for epoch in ("first", "second"):
        start = time.perf_counter()
        batches = sum(1 for _ in loader)
        figures[f"{epoch}_per_s"] = batches * WORKLOAD.batch_size / (time.perf_counter() - start)
    timing.report(figures)


def run(command: list, store: Store, latency: float, scratch: Path) -> str:
    store.traffic.reset()
    store.traffic.latency = latency
    try:
        return launch.call(command, {**os.environ, "DEMOREEL_CACHE": str(scratch / "cache")}, PATIENCE_SECONDS)
    finally:
        shutil.rmtree(scratch / "cache", ignore_errors=True)


def count_info(args: argparse.Namespace, store: Store, scratch: Path) -> None:
    run([sys.executable, "-m", "demoreel", "info", store.put(args.workload)], store, args.latency, scratch)
    moved, whole = store.traffic.bytes / 1e6, disk.megabytes(args.workload)
    print(f"info: {moved:.2f} of {whole:.0f} MB ({moved / whole:.2%}) in {len(store.traffic.requests)} requests")


def compare_epochs(args: argparse.Namespace, store: Store, scratch: Path) -> None:
    pack = args.pack or scratch / "pack"
    if not pack.exists():
        dr.pack(args.workload, pack, size=WORKLOAD.size, frames="jpeg", progress=False)
    print(f"pack: {disk.megabytes(pack):.0f} MB")
    remote = store.put(pack)
    cases = {"local": (pack, 0), "none added": (remote, 0), "delayed": (remote, args.latency)}
    rounds: list[dict[str, dict[str, float]]] = []
    for _ in range(args.rounds):
        rounds.append({})
        for name, (location, latency) in cases.items():
            disk.read_through(pack if name == "local" else scratch / "server")
            printed = run([sys.executable, __file__, location, "--epochs-only"], store, latency, scratch)
            rounds[-1][name] = figures = json.loads(printed.splitlines()[-1])
            traffic = store.traffic
            print(
                f"{name:>10}: open {figures['open_s']:.2f} s, first epoch {figures['first_per_s']:,.0f} and second "
                f"{figures['second_per_s']:,.0f} samples/s, {traffic.bytes / 1e6:,.0f} MB in "
                f"{len(traffic.requests):,} requests, at most {traffic.most_at_once} at once",
                flush=True,
            )
    for epoch, against in (("first", "none added"), ("second", "local")):
        ratios = [one["delayed"][f"{epoch}_per_s"] / one[against][f"{epoch}_per_s"] for one in rounds]
        spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
        print(f"{epoch} epoch, delayed against {against}: {statistics.median(ratios):.0%} ({spread})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", help="the folder of the lerobot workload")
    parser.add_argument("--pack", type=Path, help="its JPEG pack, made here if absent, and kept")
    parser.add_argument("--service", choices=SERVERS, default="s3")
    parser.add_argument("--latency", type=float, default=0.03, help="seconds added to every request")
    parser.add_argument("--rounds", type=int, default=3, help="0 counts only what info moves")
    parser.add_argument("--epochs-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.epochs_only:
        return time_epochs(args.workload)
    args.workload = Path(args.workload)
    with tempfile.TemporaryDirectory() as name:
        (scratch := Path(name)).joinpath("server").mkdir()
        isolated = isolated_environment(scratch)
        os.environ.clear()
        os.environ.update(isolated)
        with SERVERS[args.service](scratch / "server") as store:
            os.environ.update(store.environment)
            count_info(args, store, scratch)
            if args.rounds:
                compare_epochs(args, store, scratch)


if __name__ == "__main__":
    main()
