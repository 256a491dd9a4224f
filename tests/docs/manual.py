"""Reads the manual: its pages, and the blocks of code on them."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

BLOCK = re.compile(
    r"^ *<!-- hidden:(?P<hidden>(?:(?!-->).)*)-->"
    r"|(?:^ *<!-- (?P<kind>given|from):(?P<note>(?:(?!-->).)*)-->\s*?)?"
    r"^ *```(?P<language>[\w+]*)\n(?P<code>.*?)^ *```$",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    """A fenced block with the comment above it, or the C++ of a `hidden` comment."""

    page: Path
    line: int
    language: str
    code: str
    given: str | None = None
    excerpt_of: str | None = None

    @property
    def place(self) -> str:
        return f"{self.page}:{self.line}"


def pages_of(root: Path) -> list[Path]:
    return sorted([*root.glob("*.md"), *(root / "docs").rglob("*.md")])


def blocks_of(page: Path) -> Iterator[Block]:
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        part = "code" if match["hidden"] is None else "hidden"
        yield Block(
            page,
            line=text.count("\n", 0, match.start(part)) + 1,
            language="cpp" if part == "hidden" else match["language"],
            code=textwrap.dedent(match[part]),
            given=" ".join(match["note"].split()) if match["kind"] == "given" else None,
            excerpt_of=match["note"].strip() if match["kind"] == "from" else None,
        )
