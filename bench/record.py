#!/usr/bin/env python3
"""Runs the GPU benchmarks behind the manual's main figures, and records the machine for each.

It needs a GPU, and a Python with PyTorch for CUDA. `bench/figures.py` then updates the manual.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "bench/results"
COMMANDS = {
    "workloads": "cubist-bench --workloads bench/workloads.json --seconds 0.1",
    "other-shapes": "cubist-bench --workloads bench/other-shapes.json --seconds 0.1",
    "models": "python3 bench/models.py time",
}

# Run in a process of its own, so that this one holds no context on the GPU.
DESCRIBE_MACHINE = """
import json, torch
cudnn = torch.backends.cudnn.version()
print(json.dumps({"card": torch.cuda.get_device_name(), "PyTorch": torch.__version__.split("+")[0],
                  "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}"}))
"""


def measure(name: str, programs: Path, out: Path) -> dict[str, str] | None:
    """What the run says of itself. One that fails gives None, and leaves `out` as it was."""
    program, *options = shlex.split(COMMANDS[name])
    if program == "python3":
        command = [sys.executable, *options, "--program", str(programs / "sample-model")]
    else:
        command = [str(programs / program), *options, "--python", sys.executable]
    facts = {"command": COMMANDS[name]}
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / out.name
        with subprocess.Popen(
            [*command, "--json", rows], cwd=ROOT, stdout=subprocess.PIPE, text=True
        ) as run:
            for line in run.stdout or ():
                print(line, end="", flush=True)
                if cublas := re.search(r", cuBLAS (\d+)(\d\d)\d\d$", line):
                    facts["cuBLAS"] = f"{cublas[1]}.{int(cublas[2])}"
        if run.returncode != 0:
            print(f"{name} failed with status {run.returncode}, and is not recorded")
            return None
        shutil.copyfile(rows, out)
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"among {', '.join(COMMANDS)}; default: all")
    add("--bin", type=Path, default=ROOT / "build/bin", help="has cubist-bench and sample-model")
    add("--out", type=Path, default=RESULTS, help="the folder to write; default: bench/results")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in COMMANDS]:
        parser.error(f"there is no benchmark '{unknown[0]}'")
    for program in ("cubist-bench", "sample-model"):
        if not (options.bin / program).is_file():
            parser.error(f"{options.bin} has no {program}; build it, or give --bin")
    probe = subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], stdout=subprocess.PIPE)
    if probe.returncode != 0:
        parser.error(f"{sys.executable} has no PyTorch that sees a GPU")

    options.out.mkdir(parents=True, exist_ok=True)
    record = options.out / "runs.json"
    runs = json.loads((record if record.exists() else RESULTS / record.name).read_bytes())
    status = 0
    for name in options.names or COMMANDS:
        if facts := measure(name, options.bin.resolve(), options.out / f"{name}.json"):
            runs[name] = json.loads(probe.stdout) | facts
            record.write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")
        else:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
