"""Holds the table of modules in docs/explanation/architecture.md to the sources.

A file belongs to the row with the longest folder that holds it, where `kernels/*` is any folder
under kernels/. Other rows name a row by its first module, without the prefix "cubist.".
"""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

TOP_FOLDERS = ("modules", "dsl", "kernels", "toolchain", "python")
TEMPLATE = "toolchain/template/"  # a user's project, which `cubist new` copies
PAGE = "docs/explanation/architecture.md"
ROW = re.compile(r"^\| `([\w/*]+)` \|([^|]*)\|([^|]*)\|([^|]*)\|$", re.MULTILINE)
DECLARATION = re.compile(r"^export module ([\w.]+);", re.MULTILINE)
IMPORT = re.compile(r"^(?:export )?import ([\w.]+);", re.MULTILINE)
RE_EXPORT = re.compile(r"^export import ([\w.]+);", re.MULTILINE)


@dataclass
class Row:
    folder: str
    modules: list[str]
    job: str
    imports: list[str]

    # What the sources have, each with a file that shows it.
    found_modules: dict[str, str] = field(default_factory=dict)
    found_imports: dict[str, str] = field(default_factory=dict)
    has_files: bool = False

    @property
    def name(self) -> str:
        return self.modules[0].removeprefix("cubist.") if self.modules else self.folder

    def listed_as(self, module: str) -> str:
        """`module`, or the pattern among the row's modules that covers it."""
        return next((each for each in self.modules if PurePosixPath(module).match(each)), module)


def words_of(cell: str) -> list[str]:
    return re.findall(r"[\w.*/]+", cell)


def read_table(page: str) -> list[Row]:
    return [
        Row(folder, words_of(modules), job.strip(), words_of(imports))
        for folder, modules, job, imports in ROW.findall(page)
    ]


def row_for(file: str, rows: list[Row]) -> Row:
    """Adds an empty row for a folder that the table lacks."""
    by_folder = {row.folder: row for row in rows}
    folders = list(PurePosixPath(file).parents)[:-1]
    for folder in folders:
        # A row for a top folder is for its own files alone.
        if len(folder.parts) > 1 or len(folders) == 1:
            for name in (str(folder), f"{folder.parent}/*"):
                if name in by_folder:
                    return by_folder[name]
    rows.append(Row("/".join(folders[0].parts[:2]), [], "...", []))
    return rows[-1]


def re_exported(modules: set[str], re_exports: dict[str, set[str]]) -> set[str]:
    further = modules.union(*(re_exports[module] for module in modules if module in re_exports))
    return modules if further == modules else re_exported(further, re_exports)


def read_sources(sources: dict[str, str], rows: list[Row]) -> None:
    owners: dict[str, Row] = {}
    re_exports: dict[str, set[str]] = {}
    for file, text in sources.items():
        row = row_for(file, rows)
        row.has_files = True
        for module in DECLARATION.findall(text):
            owners[module] = row
            re_exports[module] = set(RE_EXPORT.findall(text))
            row.found_modules.setdefault(row.listed_as(module), file)
    for file, text in sources.items():
        row = row_for(file, rows)
        listed = {module for module, owner in owners.items() if owner.name in row.imports}
        implied = re_exported(listed, re_exports) - listed if row.folder.endswith("*") else set()
        for module in IMPORT.findall(text):
            owner = owners.get(module)
            if owner is not row and module not in implied:
                row.found_imports.setdefault(owner.name if owner else module, file)


def faults_of(row: Row, above: list[Row]) -> list[str]:
    if not row.has_files:
        return [f"{PAGE} has a row for {row.folder}, which holds no module and no import"]
    faults = []
    for verb, listed, found in (
        ("declares", row.modules, row.found_modules),
        ("imports", row.imports, row.found_imports),
    ):
        faults += [
            f"{file} {verb} {name}, which the row for {row.folder} in {PAGE} lacks"
            for name, file in found.items()
            if name not in listed
        ]
        faults += [
            f"{PAGE} says that {row.folder} {verb} {name}, but no file there does"
            for name in listed
            if name not in found
        ]
    earlier = [each.name for each in above]
    faults += [
        f"{file} imports {name}, whose row in {PAGE} must be above that of {row.folder}"
        for name, file in row.found_imports.items()
        if name not in earlier
    ]
    return faults


def true_row(row: Row, rows: list[Row]) -> str:
    modules = [each for each in row.modules if each in row.found_modules]
    modules += [each for each in row.found_modules if each not in modules]
    imports = [each.name for each in rows if each.name in row.found_imports]
    cells = [f"`{row.folder}`", ", ".join(f"`{each}`" for each in modules), row.job]
    return "| " + " | ".join([*cells, ", ".join(imports)]).replace("  ", " ").rstrip() + " |"


def check(page: str, sources: dict[str, str]) -> list[str]:
    rows = read_table(page)
    read_sources(sources, rows)
    report = []
    for index, row in enumerate(rows):
        if faults := faults_of(row, rows[:index]):
            report += [*faults, true_row(row, rows) if row.has_files else "Delete the row.", ""]
    return report


def main(root: Path) -> int:
    files = [file for top in TOP_FOLDERS for file in sorted((root / top).rglob("*.cpp*"))]
    texts = {str(file.relative_to(root)): file.read_text(encoding="utf-8") for file in files}
    sources = {
        file: text
        for file, text in texts.items()
        if (DECLARATION.search(text) or IMPORT.search(text)) and not file.startswith(TEMPLATE)
    }
    report = check((root / PAGE).read_text(encoding="utf-8"), sources)
    print("\n".join(report) or f"the table agrees with {len(sources)} files")
    return 0 if sources and not report else 1


if __name__ == "__main__":
    sys.exit(main(Path(__file__).resolve().parents[2]))
