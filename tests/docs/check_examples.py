"""Compiles and runs the manual's examples, exactly as they are printed.

It needs `cubist` on PATH. A fenced block is one of these:

- A whole C++ file, if it has an `import` or an `#include`. It is built alone, with nothing added.
- C++ statements, under `<!-- given: Scope& s, View x -->`. They become the body of a function with
  those parameters.
- C++ declarations. These and statements see all of fragments.hpp, and the declarations earlier on
  their page. `<!-- hidden: CODE -->` holds declarations that the reader need not see.
- An excerpt in any language, under `<!-- from: samples/demo.cpp -->`. It must be consecutive lines
  of that file. A block of C must be an excerpt, or a file that a session on its page builds.
- A `console` session. Each `$ command` runs without a GPU, in a folder of the page's own, and must
  print the lines below it, where `...` stands for any text. If no text is shown, it must succeed.
  The folder has the samples, and each earlier block whose first line is a comment that
  names a file, such as `// scale.cpp`.
- Python, which is parsed, and runs only if a session runs it.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from manual import ROOT, Block, blocks_of, pages_of

GENERATED = ROOT / "docs/reference/api"  # its blocks are declarations, copied from the sources
FILE_NAME = re.compile(r"(?://|#) ([\w-]+\.\w+)\n")
WHOLE_FILE = re.compile(r"^(?:import |#include )", re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def run(command: str, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def located(block: Block) -> str:
    return f'#line {block.line} "{block.page}"\n{block.code}\n'


def build_faults(source: str, folder: Path) -> Iterator[str]:
    if not re.search(r"^int main\(", source, re.MULTILINE):
        source += "int main() {}\n"
    (folder / "example.cpp").write_text(source, encoding="utf-8")
    result = run("cubist build example.cpp", folder)
    if result.returncode != 0:
        yield result.stdout


def excerpt_faults(block: Block, source: Path) -> Iterator[str]:
    def unindented(text: str) -> str:
        return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"

    if not source.is_file():
        yield f"{block.place}: there is no {block.excerpt_of}"
    elif unindented(block.code) not in unindented(source.read_text(encoding="utf-8")):
        yield f"{block.place}: these are not consecutive lines of {block.excerpt_of}"


def session_faults(block: Block, folder: Path) -> Iterator[str]:
    if not block.code.startswith("$ "):
        yield f"{block.place}: a console block starts with `$ `"
    status = 0
    for command, printed in COMMAND.findall(block.code):
        result = run(f"(exit {status}); {command}", folder)  # for `echo $?`
        status = result.returncode
        pieces = re.split(r"\s*\.\.\.\s*", printed.strip())
        output = re.sub(r" +\n", "\n", result.stdout).strip()
        is_same = re.fullmatch(".*".join(map(re.escape, pieces)), output, re.DOTALL)
        if not is_same or (status != 0 and not any(pieces)):
            yield f"{block.place}: `{command}` gave {status}, and printed\n{result.stdout}"


def python_faults(block: Block) -> Iterator[str]:
    try:
        ast.parse(block.code)
    except SyntaxError as error:
        yield f"{block.place}: {error}"


def is_whole_file(block: Block) -> bool:
    return block.language == "cpp" and WHOLE_FILE.search(block.code) is not None


def page_faults(blocks: list[Block], folder: Path) -> Iterator[str]:
    """Checks all but the page's fragments of C++."""
    sessions = "".join(block.code for block in blocks if block.language == "console")
    built_by_sessions = re.findall(r"^\$ cubist (?:run|check|build) (\S+)", sessions, re.MULTILINE)
    project = "".join(block.code for block in blocks if block.language == "cmake")
    if "cmake --build" in sessions:
        built_by_sessions += re.findall(r"[\w-]+\.c(?:pp)?\b", project)

    for block in blocks:
        name = FILE_NAME.match(block.code)
        if name:
            (folder / name[1]).write_text(block.code, encoding="utf-8")
            if name[1] in built_by_sessions and block.excerpt_of is None:
                continue

        if block.excerpt_of is not None:
            yield from excerpt_faults(block, ROOT / block.excerpt_of)
        elif block.language in ("c", "c++", "cc", "cxx"):
            yield f"{block.place}: nothing compiles this; C++ is marked `cpp`"
        elif block.language == "console":
            yield from session_faults(block, folder)
        elif block.language == "python":
            yield from python_faults(block)

        if is_whole_file(block):
            yield from build_faults(located(block), folder)


def fragments_of(blocks: list[Block]) -> Iterator[str]:
    for block in blocks:
        if block.language != "cpp" or block.excerpt_of is not None or is_whole_file(block):
            continue
        if block.given is None:
            yield located(block)
        else:
            yield (
                f'#line {block.line - 2} "{block.page}"\n'
                f"void line_{block.line}({block.given}) {{\n{located(block)}}}\n"
            )


def faults_of(pages: list[Path], samples: Path = ROOT / "samples") -> Iterator[str]:
    # All the fragments go into one file, since a compile costs more than any of them. Nothing
    # uses what is in its unnamed namespace, so a function there needs no definition.
    fragments = ""
    for index, page in enumerate(pages):
        blocks = list(blocks_of(page))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "samples").symlink_to(samples)
            yield from page_faults(blocks, Path(folder))
        if code := "".join(fragments_of(blocks)):
            fragments += f"namespace page_{index} {{\n{code}}}\n"
    if fragments:
        context = Path(__file__).with_name("fragments.hpp").read_text(encoding="utf-8")
        with tempfile.TemporaryDirectory() as folder:
            yield from build_faults(f"{context}namespace {{\n{fragments}}}\n", Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="*", type=Path, help="default: the whole manual")
    parser.add_argument("--samples", type=Path, default=ROOT / "samples")
    arguments = parser.parse_args()
    pages = arguments.pages or [page for page in pages_of(ROOT) if page.parent != GENERATED]

    faults = 0
    for fault in faults_of([page.resolve() for page in pages], arguments.samples.resolve()):
        faults += 1
        print(fault, flush=True)
    print(f"{len(pages)} pages, with {faults} faults in their examples")
    return 1 if faults or not pages else 0


if __name__ == "__main__":
    sys.exit(main())
