"""Checks that every C or C++ example in the manual is code that the build compiles.

An example's lines must all appear in one source file, in order. Comments and white space do not
count, and neither does a `...` that stands for code left out.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_FOLDERS = ("bench", "kernels", "samples", "tests")
EXAMPLE = re.compile(r"^```c(?:pp)?\n(.*?)^```", re.DOTALL | re.MULTILINE)
ELISION = re.compile(r"(?:^|(?<=\s))\.\.\.(?=\s|$)")


def without_comments(code: str) -> str:
    return re.sub(r"//.*", "", code)


def squeezed(code: str) -> str:
    return "".join(code.split())


def pieces_of(example: str) -> Iterator[str]:
    for line in without_comments(example).splitlines():
        yield from (piece for piece in ELISION.split(line) if piece.strip())


def count_found(pieces: list[str], source: str) -> int:
    position = 0
    for count, piece in enumerate(map(squeezed, pieces)):
        position = source.find(piece, position)
        if position < 0:
            return count
        position += len(piece)
    return len(pieces)


def main(root: Path) -> int:
    sources = [
        squeezed(without_comments(path.read_text(encoding="utf-8")))
        for folder in SOURCE_FOLDERS
        for pattern in ("*.c", "*.cpp", "*.cppm")
        for path in (root / folder).rglob(pattern)
    ]
    examples = missing = 0
    for page in [root / "README.md", *sorted((root / "docs").glob("*.md"))]:
        text = page.read_text(encoding="utf-8")
        for match in EXAMPLE.finditer(text):
            examples += 1
            pieces = list(pieces_of(match[1]))
            found = max(count_found(pieces, source) for source in sources)
            if found < len(pieces):
                missing += 1
                line = text.count("\n", 0, match.start()) + 1
                print(
                    f"{page.relative_to(root)}:{line}: no source has this example up to "
                    f"`{pieces[found].strip()}`; add it to tests/docs"
                )
    print(f"{examples - missing} of {examples} examples are compiled")
    return 0 if examples and not missing else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parents[2]))
