"""Time the packing of one workload, with every field, from opening the source to the finished pack."""

import argparse
import time
from pathlib import Path

import disk
import timing
from workloads import WORKLOADS

import demoreel as dr

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("path", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("frames", choices=["raw", "jpeg"])
    args = parser.parse_args()
    start = time.perf_counter()
    dr.pack(args.path, args.out, size=WORKLOADS[args.workload].size, frames=args.frames, progress=False)
    seconds = time.perf_counter() - start
    timing.report({"seconds": seconds, "pack_mb": disk.megabytes(args.out), "source_mb": disk.megabytes(args.path)})
