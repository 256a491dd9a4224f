"""Prints rows of results."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]


def _shape(row: Row) -> str:
    return ", ".join(f"{name} {extent:,}" for name, extent in (row["shape"] or {}).items())


def line(row: Row) -> str:
    text = f"{row['name']:20} {_shape(row):44} lines {row['lines']} / {row['peer_lines']}"
    if "failed" in row:
        return f"{text}  FAILED: {row['failed']}"
    text += f"  error {row['error']:.1e} / {row['peer_error']:.1e}"
    if row["ratio"] is not None:
        text += f"  us {row['us']} / {row['peer_us']}  ratio {row['ratio']:.2f}"
    sweep = sorted(row.get("sweep", {}).items(), key=lambda pair: pair[1])
    swept = ["  ".join(f"{label}: {us}" for label, us in sweep)] if sweep else []
    return "\n    ".join([text, *swept, *row.get("notes", [])])


def summary(rows: Sequence[Row]) -> str:
    samples = {row["name"]: row for row in rows if row["lines"] is not None}.values()
    ours, theirs = (sum(row[field] for row in samples) for field in ("lines", "peer_lines"))
    sentences = []
    if samples:
        sentences.append(f"Lines: {ours} to the twins' {theirs}, or {ours / theirs:.2f} of them.")
    if ratios := [row["ratio"] for row in rows if row["ratio"] is not None]:
        mean = statistics.geometric_mean(ratios)
        sentences.append(
            f"The twin's time over ours: {mean:.2f} as a geometric mean of {len(ratios)} rows, "
            f"and {min(ratios):.2f} at the least."
        )
    if failures := sum("failed" in row for row in rows):
        sentences.append(f"Rows that FAILED: {failures}.")
    return " ".join(sentences)


def table(rows: Sequence[Row]) -> str:
    """The table of docs/explanation/performance.md."""
    headings = "| Lesson | Twin | Lines | Twin's lines | Shape | Cubist, µs | Twin, µs | Ratio |"
    text = [headings, "|---" * 8 + "|"]
    for name, group in itertools.groupby(rows, lambda row: row["name"]):
        for index, row in enumerate(group):
            sample = [f"`{name}`", row["peer"], row["lines"], row["peer_lines"]]
            times = ["", "", "failed"]
            if row["ratio"] is not None:
                times = [f"{row['us']:,.1f}", f"{row['peer_us']:,.1f}", f"{row['ratio']:.2f}"]
            cells = [*([""] * 4 if index else sample), _shape(row), *times]
            text.append("|" + "|".join(f" {cell} " if cell else " " for cell in cells) + "|")
    cards = " and ".join(sorted({row["card"] for row in rows if row["card"]}))
    return "\n".join([*text, "", f"Measured on an {cards}."])
