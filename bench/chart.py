"""Draws ratios in SVG, with a line for each kind of kernel and a dot for each shape."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT, TOP, LINE_HEIGHT = 860, 290, 836, 96, 40
INK, GREY, FAINT, FASTER, SLOWER = "#24292f", "#57606a", "#d8dee4", "#0969da", "#d1570a"
TICKS = (0.125, 0.25, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32)


@dataclass(frozen=True)
class Series:
    label: str
    peer: str
    card: str
    ratios: dict[str, float]  # by the name of each shape


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(words)}</text>'


def dot(x: float, y: float, ratio: float, title: str = "") -> str:
    colour = FASTER if ratio >= 1 else SLOWER
    tip = title and f"<title>{escape(title)}: {ratio:.2f}</title>"
    return f'<circle cx="{x:.1f}" cy="{y:.0f}" r="5" fill="{colour}" opacity="0.6">{tip}</circle>'


def mean_mark(x: float, y: float) -> str:
    return f'<path d="M{x:.1f} {y - 11:.0f}v22" stroke="{INK}" stroke-width="3"/>'


def legend(y: float) -> Iterator[str]:
    yield dot(22, y, 1) + text(34, y + 5, "a shape on which Cubist is faster")
    yield dot(296, y, 0) + text(308, y + 5, "a shape on which Cubist is slower")
    yield mean_mark(570, y) + text(582, y + 5, "the geometric mean of the line")


def shapes(lines: Sequence[Series]) -> Iterator[str]:
    ratios = [ratio for line in lines for ratio in line.ratios.values()]
    lowest, highest = min(*ratios, 1) / 1.1, max(*ratios, 1) * 1.1
    bottom = TOP + LINE_HEIGHT * len(lines)
    cards = {line.card for line in lines}

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(ratio / lowest) / math.log(highest / lowest)

    title = f"Cubist's speed beside its peers, on an NVIDIA {' or '.join(sorted(cards))}"
    yield text(16, 28, title, 'font-size="17" font-weight="bold"')
    yield from legend(58)
    for tick in (tick for tick in TICKS if lowest <= tick <= highest):
        x = x_of(tick)
        yield f'<path d="M{x:.0f} {TOP - 8}V{bottom}" stroke="{GREY if tick == 1 else FAINT}"/>'
        yield text(x, bottom + 18, f"{tick:g}", 'text-anchor="middle"')
    axis = "The peer's time divided by Cubist's (logarithmic; 1 is equally fast)"
    yield text((LEFT + RIGHT) / 2, bottom + 42, axis, 'text-anchor="middle"')

    for index, line in enumerate(lines):
        y = TOP + LINE_HEIGHT * (index + 0.5)
        against = f"against {line.peer}" + (f" ({line.card})" if len(cards) > 1 else "")
        yield text(16, y - 2, line.label)
        yield text(16, y + 13, against, f'font-size="12" fill="{GREY}"')
        yield from (dot(x_of(ratio), y, ratio, name) for name, ratio in line.ratios.items())
        yield mean_mark(x_of(statistics.geometric_mean(line.ratios.values())), y)


def chart(lines: Sequence[Series]) -> str:
    height = TOP + LINE_HEIGHT * len(lines) + 58
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="14" fill="{INK}">'
    )
    background = f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    return "\n".join([opening, background, *shapes(lines), "</svg>\n"])
