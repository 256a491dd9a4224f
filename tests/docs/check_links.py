"""Checks that each relative link in the manual names a file, and a heading if it has an anchor.

Usage: check_links.py [FOLDER], for a manual that is installed there and not the checkout's.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from manual import ROOT, pages_of

FENCED = re.compile(r"^ *```.*?^ *```|<!--.*?-->", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`[^`\n]*`")
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def faults_of(root: Path) -> Iterator[str]:
    pages = pages_of(root)
    linked = {root / "README.md"}
    for page in pages:
        for path, anchor in LINK.findall(INLINE_CODE.sub("", prose_of(page))):
            target = (page.parent / path).resolve() if path else page
            if not (target.is_relative_to(root) and target.exists()):
                yield f"{page.relative_to(root)}: there is no {path}"
            elif anchor and anchor not in anchors_of(target):
                yield f"{page.relative_to(root)}: there is no {path}#{anchor}"
            if target != page:
                linked.add(target)
    for page in pages:
        if page not in linked:
            yield f"{page.relative_to(root)}: no other page links to this one"


def main(arguments: list[str]) -> int:
    root = Path(arguments[0]).resolve() if arguments else ROOT
    pages = pages_of(root)
    faults = list(faults_of(root))
    print(*faults, f"{len(pages)} pages, with {len(faults)} faults in their links", sep="\n")
    return 0 if pages and not faults else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
