"""Everything that can be done or refused before the first measurement."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from launch import HERE, call
from workloads import DATASETS, ENLARGED, WORKLOADS, peer_folder

_PACK_ROOM_GB = {"scenes": 1, "rlds": 2, "rlds-train": 2, "lerobot": 7}


def python_for(tool: str, args: argparse.Namespace) -> str:
    """Return the interpreter that runs a peer, or writes a format."""
    group = "tensorflow" if tool in ("tf.data", "rlds") else "lerobot"
    python = shutil.which(getattr(args, f"{group}_python"))
    if python is None:
        sys.exit(f"{tool} needs the {group} environment. Name its interpreter with --{group}-python; see --help.")
    return python


def peers_of(name: str, args: argparse.Namespace) -> list[str]:
    peers = WORKLOADS[name].peers[: 1 if args.quick else None]
    return [peer for peer in peers if peer != "wholearm.py" or args.wholearm]


def _folders_of(name: str, args: argparse.Namespace) -> list[str]:
    workload = WORKLOADS[name]
    larger = [workload.larger_folder] if args.scale and workload.larger_folder else []
    of_peers = [peer_folder(workload, peer) for peer in peers_of(name, args)]
    original = ENLARGED.get(workload.folder, workload.folder)
    return list(dict.fromkeys([original, workload.folder, *of_peers, *larger]))


def prepare(names: list[str], args: argparse.Namespace) -> None:
    for name in names:
        for peer in peers_of(name, args):
            python_for(peer, args)
    args.data.mkdir(parents=True, exist_ok=True)
    for name in names:
        for folder in _folders_of(name, args):
            if not (args.data / folder).exists():
                _write(folder, args)
    needed = max((_PACK_ROOM_GB.get(name, 0) for name in names), default=0)
    if shutil.disk_usage(args.data).free < needed * 1e9:
        sys.exit(f"The packs need {needed} GB of free disk in {args.data}.")


def _write(folder: str, args: argparse.Namespace) -> None:
    print(f"Writing {args.data / folder}", file=sys.stderr)
    # Written aside and then moved, so an interrupted write is not taken for a dataset next time.
    with tempfile.TemporaryDirectory(dir=args.data) as scratch:
        out = Path(scratch) / folder
        if folder == "lance":
            converter = Path(python_for("Lance", args)).with_name("lerobot-lance-convert")
            call([converter, "--root", args.data / "lerobot", "--out", out])
        elif source := ENLARGED.get(folder):
            call([sys.executable, HERE / "enlarge_data.py", folder, args.data / source, out])
        else:
            call([python_for(folder, args), HERE / "make_data.py", folder, out, *DATASETS[folder]])
        out.rename(args.data / folder)
