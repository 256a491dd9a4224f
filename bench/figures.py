#!/usr/bin/env python3
"""Writes the manual's measured figures, and its chart, from the files of bench/results.

In a page, it replaces what lies between the lines `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import re
import statistics
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from chart import Series, chart

from race import report

ROOT = Path(__file__).resolve().parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs/explanation/performance.md")
CHART = ROOT / "docs/pictures/performance.svg"
BLOCK = re.compile(r"^(<!-- figures: ([\w-]+) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)

Row = dict[str, Any]


class Unmeasured(Exception):
    """bench/results lacks the figures that a table needs."""


def results(name: str) -> Any:  # noqa: ANN401
    path = ROOT / f"bench/results/{name}.json"
    if not path.exists():
        raise Unmeasured(path)
    return json.loads(path.read_bytes())


def model_of(card: str) -> str:
    """The short name: H100 for NVIDIA H100 80GB HBM3."""
    return card.removeprefix("NVIDIA ").split()[0]


def benchmark_rows() -> list[Row]:
    """Every measured row of cubist-bench, with its shape, its card and its fastest peer's time."""
    rows = []
    for run in ("workloads", "other-shapes"):
        shapes = {row["name"]: row for row in json.loads((ROOT / f"bench/{run}.json").read_bytes())}
        card = model_of(results("runs")[run]["card"])
        for row in results(run):
            if row["ratio"] is not None:
                extra = {"card": card, "peer_us": min(row["peers"].values())}
                rows.append(shapes.get(row["name"], {}) | row | extra)
    return rows


def in_groups(*groups: str) -> list[Row]:
    rows = benchmark_rows()
    return [row for group in groups for row in rows if row["group"] == group]


def lacks_fast_peer(row: Row) -> bool:
    """cuBLAS is several times slower than usual on these, so they would swell any mean."""
    return bool(row["group"] == "unaligned" or row["name"] == "batched_16")


def plain_matmuls() -> list[Row]:
    return [row for row in in_groups("gemm", "skinny", "midsize") if not lacks_fast_peer(row)]


def awkward_matmuls() -> list[Row]:
    return list(filter(lacks_fast_peer, benchmark_rows()))


def model_label(row: Row) -> str:
    batch, size = row["shape"][:2]
    if row["name"] == "gpt2":
        return f"GPT-2, {batch} x {size:,} tokens"
    return f"ResNet-18, batch of {batch}"


# ---- The summary ----


def series(label: str, peer: str, rows: Sequence[Row]) -> Series:
    cards = " and ".join(sorted({model_of(row["card"]) for row in rows}))
    return Series(label, peer, cards, {row["name"]: row["ratio"] for row in rows})


def all_series() -> dict[str, Series]:
    """Each measured row is in exactly one."""
    cublas = "cuBLAS and cuBLASLt"
    attention = "cuDNN and FlashAttention-2"
    run = results("runs")["models"]
    models = [row | {"name": model_label(row)} | run for row in results("models")]
    lessons = [
        row | {"name": f"{row['name']} {' x '.join(map(str, row['shape'].values()))}"}
        for row in results("against-triton")
    ]
    lines = {
        "matmul": series("Matmul in bf16 and f16", cublas, plain_matmuls()),
        "precisions": series("Matmul in fp8 and tf32", cublas, in_groups("precisions")),
        "fused": series("Matmul with a fused epilogue", cublas, in_groups("fused")),
        "awkward": series("Matmul, unaligned or tiny", "cuBLAS's slow paths", awkward_matmuls()),
        "portable": series(
            "Matmul without Hopper's features", "cuBLAS with them", in_groups("portable", "sm120")
        ),
        "prefill": series("Attention, prefill", attention, in_groups("attention")),
        "decode": series("Attention, decode", attention, in_groups("decode")),
        "conv": series("Convolution", "cuDNN", in_groups("conv")),
        "memory": series("Softmax, norms, reductions, maps", "a plain copy", in_groups("memory")),
        "models": series("ResNet-18 and GPT-2", "torch.compile", models),
        "triton": series("The ten tile lessons", "Triton kernels", lessons),
    }
    shown = {name for line in lines.values() for name in line.ratios}
    if left_out := {row["name"] for row in benchmark_rows()} - shown - {"copy"}:
        sys.exit(f"no line of the summary has the rows {', '.join(sorted(left_out))}")
    return lines


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(map(str, cells)) for cells in (headings, *rows)]
    return "\n".join(
        [f"| {lines[0]} |", "|---" * len(headings) + "|", *(f"| {x} |" for x in lines[1:])]
    )


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def summary_table(lines: Sequence[Series]) -> str:
    cards = {line.card for line in lines}

    def cells(line: Series) -> list[object]:
        ratios = list(line.ratios.values())
        means = statistics.geometric_mean(ratios), statistics.median(ratios)
        span = f"{min(ratios):.2f} to {max(ratios):.2f}"
        row = [line.label, line.peer, len(ratios), *(f"{mean:.2f}" for mean in means), span]
        return row + [line.card] * (len(cards) > 1)

    headings = ["Kernels", "Compared with", "Shapes", "Geometric mean", "Median", "Range"]
    where = "the NVIDIA card that is named" if len(cards) > 1 else f"an NVIDIA {lines[0].card}"
    opening = f"Each figure is the fastest peer's time divided by Cubist's on {where}"
    return "\n\n".join(
        [
            paragraph(f"{opening}, so above 1 is faster."),
            table(headings + ["Card"] * (len(cards) > 1), map(cells, lines)),
        ]
    )


def headlines() -> str:
    lines = all_series()
    left_out = len(lines.pop("awkward").ratios)
    note = paragraph(
        f"That is every measured shape but {left_out} matmuls on which cuBLAS is unusually slow. "
        "The library's calls are timed back to back, so they overlap, which helps short ones."
    )
    return f"{summary_table(list(lines.values()))}\n\n{note}"


def runs() -> str:
    def cells(name: str, run: dict[str, str]) -> list[str]:
        versions = [f"{key} {run[key]}" for key in ("cuBLAS", "cuDNN", "PyTorch") if key in run]
        link = f"[`{name}.json`](../../bench/results/{name}.json)"
        return [f"`{run['command']}`", run["card"], ", ".join(versions), link]

    rows = [cells(name, run) for name, run in results("runs").items()]
    return table(["Command", "Card", "Libraries", "Output"], rows)


# ---- The library ----


def timed(rows: Sequence[Row], columns: dict[str, Callable[[Row], object]], peer: str) -> str:
    def cells(row: Row) -> list[object]:
        described = [describe(row) for describe in columns.values()]
        times = [f"{row['us']:,.1f}", f"{row['peer_us']:,.1f}", f"{row['ratio']:.2f}"]
        return [f"`{row['name']}`", *described, *times]

    return table(["Name", *columns, "Cubist, µs", f"{peer}, µs", "Ratio"], map(cells, rows))


def matmuls(rows: Sequence[Row]) -> str:
    def shape(row: Row) -> str:
        batch = f"{row['batch']} of " if "batch" in row else ""
        layout = f", `{row['layout']}`" if "layout" in row else ""
        return f"{batch}{row['m']} x {row['n']} x {row['k']}{layout}"

    def teraflops(row: Row) -> str:
        return f"{2 * row.get('batch', 1) * row['m'] * row['n'] * row['k'] / row['us'] / 1e6:,.0f}"

    return timed(rows, {"M x N x K": shape, "TFLOP/s": teraflops}, "Peer")


def other_builds() -> str:
    ways = {"tuned_": "Tuned", "built_": "Built ahead", "sample_": "Sample"}

    def cells(row: Row) -> list[str]:
        ratios = (row.get(f"{way}ratio") for way in ways)
        return [f"`{row['name']}`", *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)]

    rows = [row for row in plain_matmuls() if "built_ratio" in row]
    return table(["Name", *ways.values()], map(cells, rows))


def attention() -> str:
    columns: dict[str, Callable[[Row], object]] = {
        "Batch": lambda row: row["batch"],
        "Heads": lambda row: f"{row['hq']}/{row['hkv']}",
        "Queries x keys": lambda row: f"{row['sq']} x {row['sk']}" + ", causal" * row["causal"],
        "D": lambda row: row["d"],
        "Type": lambda row: row["dtype"],
    }
    return timed(in_groups("attention", "decode"), columns, "Peer")


def convolution() -> str:
    def filters(row: Row) -> str:
        stride = f", stride {row['stride']}" if row["stride"] > 1 else ""
        groups = f", {row['groups']} groups" if "groups" in row else ""
        return f"{row['k']} of {row['filter']} x {row['filter']}{stride}{groups}"

    def image(row: Row) -> str:
        return f"[{row['n']}, {row['hw']}, {row['hw']}, {row['c']}]"

    return timed(in_groups("conv"), {"Input": image, "Filters": filters}, "cuDNN")


def memory() -> str:
    def cells(row: Row) -> list[str]:
        tensor = f"{row['dtype']} [{row['rows']}, {row['cols']}]"
        times = f"{row['us']:,.1f}", f"{row['peer_us']:,.1f}"
        return [f"`{row['name']}`", tensor, *times, f"{row['ratio']:.2f}"]

    copy = in_groups("ceiling")[0]
    speed = 2 * 2 * copy["rows"] * copy["cols"] / copy["peer_us"] / 1e6
    headings = ["Name", "Tensor", "Cubist, µs", "Eager PyTorch, µs", "Share of the copy's speed"]
    rows = table(headings, map(cells, in_groups("memory")))
    return f"PyTorch's copy moves {speed:.2f} TB/s on the {copy['card']}.\n\n{rows}"


def overlap() -> str:
    rows = [row for row in benchmark_rows() if "serial_us" in row and row["name"] != "copy"]

    def cells(label: str, low: float, high: float) -> list[object]:
        band = [row for row in rows if low <= row["us"] < high]
        savings = [1 - row["us"] / row["serial_us"] for row in band]
        ratios = (statistics.median(row[way] for row in band) for way in ("ratio", "serial_ratio"))
        saved = f"{statistics.median(savings):.1%}", f"{max(savings):.1%}"
        return [label, len(band), *saved, *(f"{ratio:.2f}" for ratio in ratios)]

    bands = ("under 15 µs", 0, 15), ("15 to 100 µs", 15, 100), ("over 100 µs", 100, float("inf"))
    headings = ["Calls of", "Shapes", "Time saved, median", "At most", "Median ratio", "Without it"]
    return table(headings, (cells(*band) for band in bands))


def models() -> str:
    def cells(row: Row) -> list[str]:
        times = (f"{us:,.0f}" for us in (row["us"], *map(row["peers"].get, peers)))
        error = row["error"] / row["peer_errors"]["eager"]
        return [model_label(row), *times, f"{row['ratio']:.2f}", f"{error:.2f}"]

    peers = ("torch.compile", "eager")
    headings = [
        "Model",
        "Cubist, µs",
        "`torch.compile`, µs",
        "Eager, µs",
        "Ratio",
        "Relative error",
    ]
    return table(headings, map(cells, results("models")))


def triton_lines() -> str:
    samples = {row["name"]: row for row in results("against-triton")}.values()
    longest = max(samples, key=lambda row: row["peer_lines"])
    median = statistics.median(row["lines"] / row["peer_lines"] for row in samples)
    ours, theirs = (sum(row[field] for row in samples) for field in ("lines", "peer_lines"))
    return paragraph(
        f"The median lesson has {median:.2f} of its twin's lines. In all the lessons have {ours} "
        f"lines and the twins {theirs:,}, but {longest['peer_lines']} of those are "
        f"`{longest['name']}`'s alone."
    )


# ---- Cubist's own costs ----


def named_times(name: str, subject: str, headings: dict[str, str]) -> str:
    """A column for each field that `headings` names."""
    run = results(name)
    rows = ([row["name"], *(f"{row[field]:.2f}" for field in headings)] for row in run["rows"])
    machine = paragraph(f"Measured on: {run['machine']}.")
    return f"{table([subject, *headings.values()], rows)}\n\n{machine}"


def first_build() -> str:
    headings = {"seconds": "First build, s", "edit_seconds": "After an edit, s"}
    return named_times("first-build", "Built by", headings)


def dispatch() -> str:
    fields = ("repeated_us", "moved_us", "in_hand_us", "first_in_class_us")
    headings = ["Call", "Repeated", "At new addresses", "The same, kernel in hand", "At a new size"]
    rows = results("dispatch-host")
    return table(
        headings, ([f"`{row['call']}`", *(f"{row[f]:.2f}" for f in fields)] for row in rows)
    )


def picks() -> str:
    run = results("picks")
    ratios = [shape["ratio"] for shape in run["shapes"]]
    return paragraph(
        f"On an {run['card']}, the ordinary call reaches {run['mean']:.3f} of the tuned winner's "
        f"speed, as a geometric mean of {len(ratios)} shapes. The worst shape reaches "
        f"{run['worst']:.2f}, and {sum(ratio >= 0.94 for ratio in ratios)} reach 0.94 or more."
    )


def any_shape() -> str:
    run = results("layer")
    first, means = run["first_call_us"], dict(run["speed"]["geometric_means"])
    layer, worst = means.pop("layer"), min(row["layer"] for row in run["speed"]["rows"])
    rows = {
        "Kernels compiled": run["compiles"],
        "Time to compile them": f"{run['warm_seconds']:.1f} s",
        "Growth of the process's resident memory": f"{run['resident_mib']:.0f} MiB",
        "The part of that which is live heap": f"{run['heap_mib']:.0f} MiB",
        "Host time of the first call at a new count, median": f"{first['median']:.0f} µs",
        "The same at the 99th percentile": f"{first['percentile_99']:.0f} µs",
        "The layer's speed, as a share of that with exact kernels": f"{layer:.3f}",
        "The same at the worst count": f"{worst:.3f}",
        "The same for each call alone": f"{min(means.values()):.3f} to {max(means.values()):.3f}",
    }
    return table([f"On an {run['card']}", "Result"], rows.items())


BLOCKS: dict[str, Callable[[], str]] = {
    "headlines": headlines,
    "summary": lambda: summary_table(list(all_series().values())),
    "runs": runs,
    "overlap": overlap,
    "matmul": lambda: matmuls(plain_matmuls()),
    "matmul-precisions": lambda: matmuls(in_groups("precisions", "fused")),
    "matmul-awkward": lambda: matmuls(awkward_matmuls()),
    "matmul-portable": lambda: matmuls(in_groups("portable", "sm120")),
    "matmul-builds": other_builds,
    "attention": attention,
    "convolution": convolution,
    "memory": memory,
    "models": models,
    "triton": lambda: f"{report.table(results('against-triton'))}\n\n{triton_lines()}",
    "first-build": first_build,
    "python-call": lambda: named_times("python-call", "Call", {"us": "Host time, µs"}),
    "dispatch": dispatch,
    "picks": picks,
    "any-shape": any_shape,
}


def filled(block: re.Match[str]) -> str:
    start, name, end = block.groups()
    if name in BLOCKS:
        try:
            return f"{start}{BLOCKS[name]()}\n{end}"
        except Unmeasured:
            return f"{start}This has not been measured.\n{end}"
    # The programs behind these tables print text, which printed.json holds as it was copied.
    headings, *rows = results("printed")[name]
    return f"{start}{table(headings, rows)}\n{end}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    checks = parser.parse_args().check
    texts = {page: page.read_text(encoding="utf-8") for page in PAGES}
    used = {block[2] for text in texts.values() for block in BLOCK.finditer(text)}
    if odd := used ^ {*BLOCKS, *results("printed")}:
        sys.exit(f"these figures lack a place in a page, or data: {', '.join(sorted(odd))}")
    wanted = {page: BLOCK.sub(filled, text) for page, text in texts.items()}
    wanted[CHART] = chart(list(all_series().values()))
    stale = [path for path, text in wanted.items() if path.read_text(encoding="utf-8") != text]
    if checks and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"out of date: {names}\nRun python3 bench/figures.py")
    for path in stale:
        path.write_text(wanted[path], encoding="utf-8")


if __name__ == "__main__":
    main()
