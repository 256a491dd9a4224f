"""Writes docs/reference/api.md from the module interfaces; with --check, fails if the page is out of date."""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTRODUCTION = """\
# API reference

Every public name, with the interface file that gives its signature and its contract. Parentheses
list the public members of a type or a namespace. All are in namespace `cubist`.

`toolchain/do exec python tests/docs/api_index.py` writes this page.
"""


@dataclass(frozen=True)
class Section:
    title: str
    module: str
    target: str
    page: str
    paths: tuple[str, ...]


SECTIONS = (
    Section("Numbers and targets", "cubist", "cubist", "semantics", ("modules/ir/base",)),
    Section("Threads", "cubist", "cubist", "language", ("dsl/thread",)),
    Section("Tiles", "cubist", "cubist", "tiles", ("dsl/tile",)),
    Section("Runtime", "cubist", "cubist", "runtime", ("modules/runtime/*.cppm",)),
    Section("Verdicts", "cubist", "cubist", "simulator", ("modules/sim",)),
    Section("Untyped tensors", "cubist.untyped", "untyped", "language", ("dsl/untyped",)),
    Section("Inspecting", "cubist.inspect", "inspect", "inspecting", ("dsl/inspect",)),
    Section("DLPack", "cubist.dlpack", "dlpack", "runtime", ("modules/runtime/dlpack",)),
    Section(
        "Safetensors",
        "cubist.safetensors",
        "safetensors",
        "command-line",
        ("modules/runtime/safetensors",),
    ),
    Section(
        "Matmul",
        "cubist.kernels.matmul",
        "matmul",
        "matmul",
        ("kernels/matmul", "kernels/common/common.cppm"),
    ),
    Section(
        "Components",
        "cubist.kernels.components",
        "components",
        "components",
        ("kernels/components",),
    ),
    Section(
        "Attention", "cubist.kernels.attention", "attention", "attention", ("kernels/attention",)
    ),
    Section("Convolution", "cubist.kernels.conv", "conv", "convolution", ("kernels/conv",)),
    Section(
        "Memory-bound kernels",
        "cubist.kernels.memory",
        "memory_kernels",
        "memory-kernels",
        ("kernels/memory",),
    ),
    Section(
        "Add + RMS norm",
        "cubist.kernels.add_rms_norm",
        "add_rms_norm",
        "memory-kernels",
        ("kernels/add_rms_norm",),
    ),
    Section(
        "The whole library", "cubist.kernels", "kernels", "operations", ("kernels/kernels.cppm",)
    ),
    Section(
        "Operations",
        "cubist.operation",
        "operation",
        "operations",
        ("dsl/operation", "modules/operation"),
    ),
    Section(
        "A command of your own",
        "cubist.command",
        "command",
        "command-line",
        ("toolchain/cli/command.cppm",),
    ),
    Section("Dispatch", "cubist.dispatch", "dispatch", "dispatch", ("modules/dispatch",)),
    Section(
        "Tuning the library", "cubist.kernels.tuning", "tuning", "dispatch", ("kernels/tuning",)
    ),
    Section("Graphs", "cubist.graph", "graph", "graphs", ("modules/graph",)),
    Section("Lowering", "cubist.kernels.lowering", "lowering", "graphs", ("kernels/lowering",)),
)

NOT_CODE = re.compile(r"""//.*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\[\[.*?\]\]""")
TYPE = re.compile(r"\b(?:class|struct|namespace|concept|using)\s+(\w+)\b(?!::|\s*<)")
INTERNAL_TYPE = re.compile(r"\b(ir|sim|cuda)::|\bdetail::(Any|Bundle|Window)")
ACCESS = re.compile(r"\b(public|protected|private):")


def statements(code: str) -> Iterator[tuple[str, str]]:
    """Each outermost statement: its text up to the first brace, and what the braces hold."""
    start = opening = braces = parentheses = 0
    for position, character in enumerate(code):
        parentheses += {"(": 1, ")": -1}.get(character, 0)
        if parentheses:
            continue
        if character == "{":
            opening = position if braces == 0 else opening
            braces += 1
        elif character == "}":
            braces -= 1
            if braces == 0:
                yield code[start:opening].strip(), code[opening + 1 : position]
                start = position + 1
        elif character == ";" and braces == 0:
            yield code[start:position].strip(), ""
            start = position + 1


def without_brackets(head: str) -> str:
    """Template arguments go, and each parameter list becomes `@`."""
    while (shorter := re.sub(r"\([^()]*\)", "@", head)) != head:
        head = shorter
    while (shorter := re.sub(r"<[^<>]*>", " ", head)) != head:
        head = shorter
    return head


def name_of(head: str) -> str | None:
    """None for an operator, a constructor, a friend, or the rest of an earlier declaration."""
    if re.search(r"\b(operator|friend|static_assert|extern)\b|^[,:]", head):
        return None
    head = re.sub(r"\b(?:decltype|explicit|requires|alignas)\s*@", "", without_brackets(head))
    if declared := TYPE.search(head):
        return declared[1]
    declarator = re.split(r"[@=]", head)[0]
    named = re.search(r"[\w&*]\s+[&*]?(\w+)\s*$", declarator)
    return named[1] if named and named[1] not in ("requires", "enum") else None


def members_of(name: str, head: str, body: str) -> Iterator[str]:
    if re.search(r"\benum\b", head):
        yield from re.findall(r"(?:^|,)\s*(\w+)", body)
        return
    is_public = "class" not in without_brackets(head).split()
    for member, _ in statements(body):
        *labels, declaration = ACCESS.split(member)
        is_public = labels[-1] == "public" if labels else is_public
        found = name_of(declaration)
        if (
            is_public
            and found
            and found not in (name, "detail")
            and not INTERNAL_TYPE.search(declaration)
        ):
            yield found


def exported(source: str) -> Iterator[tuple[str, str, str]]:
    """Each statement, after the namespace within `cubist` that it lies in, such as `op::`."""
    for namespace, inside in statements(NOT_CODE.sub("", source)):
        if nested := re.fullmatch(r"export namespace cubist(?:::(op|library[\w:]*))?", namespace):
            prefix = f"{nested[1]}::" if nested[1] else ""
            yield from ((prefix, *each) for each in statements(inside))
        elif namespace == "namespace cubist":
            yield from (("", *each) for each in statements(inside) if each[0].startswith("export "))


def public_names(source: str) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for prefix, head, body in exported(source):
        has_members = re.search(r"\b(class|struct|namespace)\b", without_brackets(head))
        name = name_of(head)
        if name and name != "detail" and (body or not has_members):
            members = names.setdefault(prefix + name, [])
            members += members_of(name, head, body) if has_members else []
    return names


def rows_of(root: Path, section: Section) -> Iterator[str]:
    for path in section.paths:
        pattern = path if path.endswith(".cppm") else f"{path}/**/*.cppm"
        for file in sorted(root.glob(pattern)):
            entries = [
                f"**`{name}`** ({', '.join(dict.fromkeys(members))})" if members else f"`{name}`"
                for name, members in public_names(file.read_text(encoding="utf-8")).items()
            ]
            if entries:
                yield f"| [{file.stem}](../{file.relative_to(root)}) | {', '.join(entries)} |"


def page(root: Path) -> str:
    lines = [INTRODUCTION]
    for section in SECTIONS:
        lines += [
            f"## {section.title}\n",
            f"`import {section.module};` and link `cubist::{section.target}`. "
            f"See [{section.page}.md]({section.page}.md).\n",
            "| File | Names |",
            "|---|---|",
            *rows_of(root, section),
            "",
        ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    root = Path(__file__).resolve().parents[2]
    target = root / "docs/reference/api.md"
    if not parser.parse_args().check:
        target.write_text(page(root), encoding="utf-8")
    elif target.read_text(encoding="utf-8") != page(root):
        sys.exit("docs/reference/api.md is out of date: run tests/docs/api_index.py")


if __name__ == "__main__":
    main()
