#!/usr/bin/env python3
"""Times a user's first build, and an edit, in processor seconds.

Usage: first_build.py PREFIX [--json OUT]

PREFIX is an installed package whose toolchain exists. Each trial has a new project and an empty
cache, and each figure is the median of the trials, with every child process counted.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

TRIALS = 5

SOURCE = """\
#include <cstdio>
#include <vector>

import cubist;
import cubist.kernels;
using namespace cubist;

void scale_rows(Scope& s, In<f32, 2> x, Out<f32, 2> y) {
  s.grid(x.extent(0), 128);
  const auto row = s.block_index();
  for (const auto column : s.range(s.thread_index(), x.extent(1), s.block_size())) {
    y(row, column) = x(row, column) * FACTOR;
  }
}
"""
MAIN = """
int main() {
  const Device device = Device::simulator();
  const Tensor x = device.upload(std::vector<f32>(64 * 64, 1), {64, 64});
  const Tensor y = device.allocate(DType::f32, {64, 64});
  const Tensor z = device.allocate(DType::f32, {64, 64});
  compile(device, scale_rows)(x, y);
  matmul(device, x, y, z);
  std::printf("%g\\n", device.download<f32>(z)[0]);
}
"""
EXPORTS = """
void cubist_exports(Exports& exports) {
  exports.add("scale_rows", scale_rows);
}
"""
PROJECT = """\
cmake_minimum_required(VERSION 3.25...4.4)
project(app LANGUAGES C CXX)
find_package(cubist REQUIRED)
"""
PROGRAM = "add_executable(app app.cpp)\ntarget_link_libraries(app PRIVATE cubist::kernels)\n"
LIBRARY = "cubist_add_kernels(app SOURCES app.cpp IMPORTS cubist::kernels ARCHITECTURES 90a)\n"

Command = list[str]


def processor_seconds(commands: list[Command], folder: Path) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    environment = os.environ | {"CUBIST_CACHE_DIR": str(folder / "cache")}
    before = used()
    for command in commands:
        subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return used() - before


def trial(text: str, target: str, setup: list[Command], steps: list[Command]) -> list[float]:
    """The first build with its set-up, and the same steps after an edit to the kernel."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "CMakeLists.txt").write_text(PROJECT + target)
        times = []
        for factor, commands in (("2", setup + steps), ("3", steps)):
            (folder / "app.cpp").write_text(text.replace("FACTOR", factor))
            times.append(processor_seconds(commands, folder))
        return times


def ways(prefix: Path) -> dict[str, Callable[[], list[float]]]:
    cubist, pinned = str(prefix / "bin/cubist"), str(prefix / "bin/cubist-env")
    configure = [[pinned, "cmake", "-B", "build", "-G", "Ninja"]]
    build = [[pinned, "cmake", "--build", "build"]]
    own_configure = [["cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}"]]
    own_build = [["cmake", "--build", "build"]]
    program, library = SOURCE + MAIN, SOURCE + EXPORTS
    return {
        "`cubist run`": lambda: trial(program, "", [], [[cubist, "run", "app.cpp"]]),
        "`cubist check`": lambda: trial(library, "", [], [[cubist, "check", "app.cpp"]]),
        "`find_package`, and running the program": lambda: trial(
            program, PROGRAM, configure, [*build, ["build/app"]]
        ),
        "`cubist_add_kernels`": lambda: trial(library, LIBRARY, configure, build),
        "`cubist_add_kernels`, with the system's compiler and CMake": lambda: trial(
            library, LIBRARY, own_configure, own_build
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    rows = []
    for name, run in ways(options.prefix.resolve()).items():
        first, edit = map(statistics.median, zip(*(run() for _ in range(TRIALS)), strict=True))
        print(f"{name}: {first:.2f} s at first, {edit:.2f} s after an edit", flush=True)
        rows.append({"name": name, "seconds": round(first, 2), "edit_seconds": round(edit, 2)})
    if options.json:
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
        options.json.write_text(json.dumps({"machine": processor, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
