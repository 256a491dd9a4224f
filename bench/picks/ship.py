"""Tunes common bf16 GEMMs on this machine's card, and makes them its entries in the shipped table.

    python bench/picks/ship.py [--program build/bin/cubist] [--output FILE]

Other cards' entries stay. Each entry keeps only its best few scores, since the table is compiled
into every program.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = ROOT / "modules/dispatch/shipped.json"
KEPT_SCORES = 3

SQUARES = [(size, size, size) for size in (4096, 1024, 2048, 8192)]

# A Llama-3-8B layer's, at few M, since each costs a server a compile beside its size class's.
LAYER = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SHAPES = [*SQUARES, *((1, n, k) for n, k in LAYER), (4096, *LAYER[0])]

Entry = dict[str, Any]


def trimmed(entry: Entry) -> Entry:
    """Candidates that failed stay, so that they are never picked."""
    ranked = [score for score in entry["scores"] if score["standing"] == "ranked"]
    failed = [s for s in entry["scores"] if s["standing"] not in ("ranked", "refused")]
    best = [{**s, "us": round(s["us"], 3), "error": round(s["error"], 6)} for s in ranked]
    return {**entry, "scores": best[:KEPT_SCORES] + failed}


def write_table(path: Path, entries: list[Entry]) -> None:
    lines = ",\n".join(f"  {json.dumps(trimmed(entry))}" for entry in entries)
    path.write_text(f'{{"version": 1, "entries": [\n{lines}\n]}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description="Tunes the shipped table's GEMMs on this card.")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/cubist")
    parser.add_argument("--output", type=Path, default=SHIPPED)
    parser.add_argument("--shortlist", type=int, default=16, help="candidates for each problem")
    arguments = parser.parse_args()

    shipped: list[Entry] = json.loads(SHIPPED.read_text())["entries"]
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder) / "table.json"
        options = ["--again", "--shortlist", str(arguments.shortlist), "--table", str(table)]
        for m, n, k in SHAPES:
            flags = ["--m", str(m), "--n", str(n), "--k", str(k)]
            subprocess.run([arguments.program, "tune", "matmul", *flags, *options], check=True)
            tuned: list[Entry] = json.loads(table.read_text())["entries"]
            others = [entry for entry in shipped if entry["card"] != tuned[0]["card"]]
            write_table(arguments.output, others + tuned)


if __name__ == "__main__":
    main()
