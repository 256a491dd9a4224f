"""Checks that each relative link in the manual names a file, and a heading if it has an anchor."""

import re
import sys
from pathlib import Path

CODE = re.compile(r"^```.*?^```|`[^`\n]*`", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def main(root: Path) -> int:
    links = broken = 0
    for page in [root / "README.md", *sorted((root / "docs").glob("*.md"))]:
        for path, anchor in LINK.findall(CODE.sub("", page.read_text(encoding="utf-8"))):
            links += 1
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken += 1
                print(f"{page.relative_to(root)}: there is no {path}{anchor and '#'}{anchor}")
    print(f"{links - broken} of {links} links lead somewhere")
    return 0 if links and not broken else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parents[2]))
