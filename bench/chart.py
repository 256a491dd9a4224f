"""Draws the JSON of cubist-bench in SVG, with a line for each group and a dot for each row."""

import argparse
import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, LINE_HEIGHT = 720, 110, 690, 70, 26
INK, FAINT, FASTER, SLOWER = "#24292f", "#d8dee4", "#0969da", "#bc4c00"

Groups = dict[str, dict[str, float]]


def ratios_by_group(results: Path) -> Groups:
    groups: Groups = {}
    for row in json.loads(results.read_text(encoding="utf-8")):
        # The copy row is the memory group's yardstick.
        if row["ratio"] is not None and row["name"] != "copy":
            groups.setdefault(row["group"], {})[row["name"]] = row["ratio"]
    if not groups:
        raise ValueError("no row was measured")
    return groups


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def shapes(groups: Groups, card: str) -> Iterator[str]:
    powers = [math.log2(ratio) for rows in groups.values() for ratio in rows.values()]
    lowest, highest = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)
    bottom = TOP + LINE_HEIGHT * len(groups)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    yield text(16, 24, f"The vendor's time over Cubist's, on an {card}. Each dot is a shape.")
    for power in range(lowest, highest + 1):
        x = x_of(2.0**power)
        yield text(x, TOP - 14, f"{2.0**power:g}" if power else "1: as fast", "middle")
        yield f'<path d="M{x:.0f} {TOP - 6}V{bottom}" stroke="{FAINT if power else INK}"/>'

    for line, (group, rows) in enumerate(groups.items()):
        y = TOP + LINE_HEIGHT * (line + 0.5)
        yield text(16, y + 5, group)
        for name, ratio in rows.items():
            yield (
                f'<circle cx="{x_of(ratio):.1f}" cy="{y:.0f}" r="5" fill-opacity="0.6" '
                f'fill="{FASTER if ratio >= 1 else SLOWER}">'
                f"<title>{escape(name)}: {ratio:.2f}</title></circle>"
            )


def chart(groups: Groups, card: str) -> str:
    height = TOP + LINE_HEIGHT * len(groups) + 16
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="14" fill="{INK}">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *shapes(groups, card), "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what cubist-bench --json wrote")
    parser.add_argument("--card", required=True, help="for the title, as in H100")
    arguments = parser.parse_args()
    try:
        groups = ratios_by_group(arguments.results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} holds no results of cubist-bench: {error!r}")
    print(chart(groups, arguments.card))


if __name__ == "__main__":
    main()
