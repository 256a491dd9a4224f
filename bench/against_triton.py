#!/usr/bin/env python3
"""Races samples/tiles against their Triton twins; see docs/explanation/benchmarks.md."""

import argparse
import json
import sys
import time
from pathlib import Path

from race import report

ROOT = Path(__file__).resolve().parent.parent
NAMES = sorted(path.stem for path in (ROOT / "bench/race/cases").glob("[a-z]*.py"))


def parse_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in NAMES]:
        raise argparse.ArgumentTypeError(f"no sample {unknown[0]}: choose among {', '.join(NAMES)}")
    return names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", type=Path, metavar="OUT", help="write the rows there")
    add("--only", type=parse_names, default=NAMES, metavar="NAME,...", help="default: all")
    add("--sweep", action="store_true", help="also time the other settings that a case lists")
    add("--seconds", type=float, default=0.4, help="of replays for each row; default: 0.4")
    add("--timeout", type=float, default=150, help="seconds to warm up, and for each sample")
    add("--bin", type=Path, help="folder of cubist-sample-kernel; default: build/[bundle/]bin")
    add("--simulate", action="store_true", help="no GPU: count lines, and check one small shape")
    add("--table", type=Path, metavar="JSON", help="only print those results as Markdown")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if options.table:
        print(report.table(json.loads(options.table.read_text())))
        return 0

    folders = [options.bin] if options.bin else [ROOT / "build/bin", ROOT / "build/bundle/bin"]
    programs = [path for folder in folders if (path := folder / "cubist-sample-kernel").exists()]
    if not programs:
        sys.exit(f"{folders[0]} has no cubist-sample-kernel: run toolchain/do build")

    sys.path.append(str(ROOT / "toolchain/python"))
    try:
        from race import processes
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: run pip install -r bench/race/requirements.txt")

    start = time.monotonic()
    rows = []
    for row in processes.race_all(programs[0].resolve(), options):
        print(report.line(row), flush=True)
        rows.append(row)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
    print(report.summary(rows), f"It took {time.monotonic() - start:.0f} s.")
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
