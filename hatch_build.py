"""Compile the C library in `src/demoreel/kernels` on install, with the Clang that the `ziglang` package holds."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

PACKAGE = Path(__file__).parent / "src/demoreel/kernels"
# Zig's name for the processor of each build. The baseline for x86-64 is that of NumPy and PyArrow, and the other
# build adds only what `has_avx2` looks for.
BUILDS = {
    "x86_64": {"baseline": "x86_64_v2", "avx2": "x86_64_v3-bmi-bmi2-f16c-fma-lzcnt-movbe"},
    "aarch64": {"baseline": "baseline"},
}
# Without fused multiply-add, every processor rounds alike.
FLAGS = "-std=gnu11 -O3 -ffp-contract=off -shared -fPIC -fvisibility=hidden -s -Wall -Wno-psabi -Wno-pass-failed"


class BuildHook(BuildHookInterface):
    """Puts the library into the wheel, or for an editable install beside its source."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            libraries = compile_library(this_target(), PACKAGE)
            for old in {*PACKAGE.glob("kernels-*-*.*")} - {*libraries}:
                old.unlink()
            return
        self._scratch = Path(tempfile.mkdtemp())
        for library in compile_library(this_target(), self._scratch):
            build_data["force_include"][str(library)] = f"demoreel/kernels/{library.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{_platform_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            shutil.rmtree(self._scratch)


def compile_library(target: str, folder: Path) -> list[Path]:
    """Put each build for one of Zig's targets, such as "aarch64-macos", into the folder."""
    library_name = runpy.run_path(str(PACKAGE / "__init__.py"))["library_name"]
    builds = BUILDS[target.split("-")[0]]

    def compile_build(build: str, scratch: str) -> Path:
        made = Path(scratch, library_name(build))
        options = [*FLAGS.split(), "-target", target, f"-mcpu={builds[build]}", "-o", made]
        # Zig would keep a cache in the home folder, which a container may not have.
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        command = [sys.executable, "-m", "ziglang", "cc", *options, *sorted(PACKAGE.glob("*.c"))]
        subprocess.run(command, env=environment, check=True)
        return made.replace(folder / made.name)  # a process that has loaded the old file keeps it

    with tempfile.TemporaryDirectory(prefix="kernels-", dir=folder.absolute()) as scratch, ThreadPoolExecutor() as pool:
        return list(pool.map(partial(compile_build, scratch=scratch), builds))


def this_target() -> str:
    """Zig's name for the system and the processor that this Python was built for."""
    tag = _platform_tag()
    if not tag.endswith(("x86_64", "amd64", "aarch64", "arm64")):
        raise RuntimeError(f"demoreel runs on x86-64 and 64-bit Arm, but this Python is for {tag}.")
    processor = "aarch64" if tag.endswith(("aarch64", "arm64")) else "x86_64"
    linux = "linux-musl" if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "") else "linux-gnu.2.17"
    system = {"linux": linux, "darwin": "macos.11.0", "win32": "windows-gnu"}[sys.platform]
    return f"{processor}-{system}"


def _platform_tag() -> str:
    return next(tag.platform for tag in sys_tags() if not tag.platform.startswith(("manylinux", "musllinux")))


if __name__ == "__main__":  # python hatch_build.py [TARGET FOLDER]
    target, folder = sys.argv[1:] or (this_target(), PACKAGE)
    compile_library(target, Path(folder))
