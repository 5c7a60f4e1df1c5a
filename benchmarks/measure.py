"""Every measurement of one workload, in order."""

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import disk
import gil
from launch import CORES, HERE, LaunchError, figures_of
from prepare import peers_of, python_for
from results import IN_PLACE, POOL, Results, pack_subject
from workloads import WORKLOADS, peer_folder

_PATIENCE_SECONDS = 300  # for one process, beyond its timed loop


class Measurement:
    """A process that fails is recorded, and the rest go on. Packs and caches are written in `scratch`."""

    def __init__(self, name: str, args: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.name, self.workload, self.args, self.results, self.scratch = name, WORKLOADS[name], args, results, scratch
        self.folders = {IN_PLACE: args.data / self.workload.folder}  # and each pack, once it is written
        self.best_workers: dict[str, int] = {}
        self.is_thorough = not (args.quick or self.workload.is_augmented)  # with bare loops, threads and a cold cache

    def run(self) -> None:
        self.results.begin(self.name, self.args.rounds, self.args.seconds)
        for frames in self.workload.packs:
            self.pack(frames)
        for _ in range(self.args.rounds):
            self.round()
        if self.workload.pool and gil.py_spy():
            self.demoreel(POOL, "gil", "--pool", "--measure", "gil", "--threads", 1)
        for form in self.folders if self.workload.has_frames else ():
            if gil.py_spy():
                self.demoreel(form, "gil", "--measure", "gil", "--threads", 1)
            if disk.CAN_EVICT and self.is_thorough:
                self.cold(form)
        self.results.finish(self.name)

    def pack(self, frames: str) -> None:
        disk.read_through(self.folders[IN_PLACE])
        form, out = pack_subject(frames), self.scratch / f"{frames}.reel"
        command = [sys.executable, HERE / "time_pack.py", self.name, self.path(IN_PLACE), out, frames]
        if self.record(form, "packing", command, self.empty_cache(form)):
            self.folders[form] = out

    def round(self) -> None:
        """Speeds drift on a shared machine, so each round runs every side."""
        os.sync()  # or writing a pack out would take time from the loops
        for peer in peers_of(self.name, self.args):
            self.peer(peer)
        for form in self.folders:
            self.open_twice(form)
            if self.is_thorough:
                self.bare_loop(form, "bare loop")
            if self.is_thorough and self.workload.has_frames:
                self.in_turns(form, "threads")
                self.bare_loop(form, "bare threads", "--ratio")
        if self.workload.pool:
            self.demoreel(POOL, "speed", "--pool", "--measure", "epoch")
        if self.workload.transforms:
            self.demoreel("transformed", "speed", "--transformed")
        if self.args.scale and self.workload.larger_folder:
            self.open_twice("larger")
            disk.read_through(self.folder("larger"))
            self.in_turns(IN_PLACE, "scale", "--larger", self.path("larger"))

    def peer(self, peer: str) -> None:
        """The first round tries no workers and one per core. The faster counts, and later rounds use it."""
        folder = self.args.data / peer_folder(self.workload, peer)
        disk.read_through(folder)
        command = [python_for(peer, self.args), HERE / "time_peer.py", peer, self.name, folder]
        command += ["--seconds", self.args.seconds, *(["--wholearm", self.args.wholearm] if self.args.wholearm else [])]
        choices = [self.best_workers[peer]] if peer in self.best_workers else [0] if peer == "tf.data" else [0, CORES]
        tried = [self.launch(peer, f"{count} workers", [*command, "--workers", count]) for count in choices]
        if best := max(filter(None, tried), key=lambda figures: figures["samples_per_s"], default=None):
            self.best_workers[peer] = best["workers"]
            self.results.add(self.name, peer, "speed", best)

    def open_twice(self, subject: str) -> None:
        self.empty_cache(subject)
        self.demoreel(subject, "first open", "--measure", "first-batch")
        self.demoreel(subject, "speed")

    def bare_loop(self, form: str, kind: str, *options: object) -> None:
        if form == IN_PLACE:
            disk.read_through(self.folder(form))
        command = [sys.executable, HERE / "time_bare.py", self.name, self.path(IN_PLACE), "--form", form]
        self.record(form, kind, [*command, "--seconds", self.args.seconds, *options], self.cache(IN_PLACE))

    def in_turns(self, form: str, kind: str, *options: object) -> None:
        disk.read_through(self.folder(form))
        command = [sys.executable, HERE / "time_ratio.py", self.name, self.path(form), "--seconds", self.args.seconds]
        self.record(form, kind, [*command, *options], self.cache(form))

    def cold(self, form: str) -> None:
        self.results.add(self.name, form, "disk", {"mb_per_s": disk.sequential_mb_per_s(self.folders[form])})
        self.demoreel(form, "cold", "--measure", "first-pass", before=disk.evict)

    def demoreel(self, subject: str, kind: str, *options: object, before: Callable = disk.read_through) -> None:
        before(self.folder(subject))  # every time, since some systems drop cached pages that are idle for seconds
        command = [sys.executable, HERE / "time_demoreel.py", self.name, self.path(subject)]
        self.record(subject, kind, [*command, "--seconds", self.args.seconds, *options], self.cache(subject))

    def folder(self, subject: str) -> Path:
        if subject == "larger":
            return self.args.data / self.workload.larger_folder
        return self.folders.get(subject, self.folders[IN_PLACE])

    def path(self, subject: str) -> Path:
        folder = self.folder(subject)
        return folder if folder.parent == self.scratch else folder / self.workload.file

    def cache(self, subject: str) -> Path:
        return self.scratch / f"cache of {subject}"

    def empty_cache(self, subject: str) -> Path:
        shutil.rmtree(self.cache(subject), ignore_errors=True)
        return self.cache(subject)

    def record(self, subject: str, kind: str, command: list, cache: Path) -> bool:
        if figures := self.launch(subject, kind, command, cache):
            self.results.add(self.name, subject, kind, figures)
        return bool(figures)

    def launch(self, subject: str, kind: str, command: list, cache: Path | None = None) -> dict[str, float] | None:
        label = f"{self.name}, {subject}, {kind}"
        try:
            figures = figures_of(command, cache or self.cache(subject), _PATIENCE_SECONDS + self.args.seconds)
        except LaunchError as error:
            self.results.fail(self.name, f"{label}: {error}")
            print(f"{label}: FAILED. {error}", file=sys.stderr)
            return None
        print(f"{label}: {', '.join(f'{key} {value:,.2f}' for key, value in figures.items())}", file=sys.stderr)
        return figures
