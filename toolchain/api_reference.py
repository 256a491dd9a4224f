#!/usr/bin/env python3
"""Writes the API reference, docs/reference/api.md and api/, from the module interfaces.

Doxygen reads the declarations and their comments, and clang-format lays them out. Both are in the
pinned toolchain: run this as `toolchain/do exec python toolchain/api_reference.py`.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element, parse

ROOT = Path(__file__).resolve().parent.parent
INDEX = ROOT / "docs/reference/api.md"
FOLDER = ROOT / "docs/reference/api"

DOXYFILE = """
INPUT = dsl kernels modules toolchain/cli/command.cppm
EXCLUDE = modules/cuda modules/ir/base/standard.cppm
FILE_PATTERNS = *.cppm
RECURSIVE = YES
EXTRACT_ALL = YES
AUTOLINK_SUPPORT = NO
SORT_MEMBER_DOCS = NO
MAX_INITIALIZER_LINES = 100
GENERATE_HTML = NO
GENERATE_LATEX = NO
GENERATE_XML = YES
XML_PROGRAMLISTING = NO
QUIET = YES
"""


@dataclass(frozen=True)
class Topic:
    page: str
    title: str
    guide: str  # the page that explains it, from docs/
    sources: dict[str, str]  # the start of a file's path, and the module that a user imports


TOPICS = (
    Topic("numbers", "Numbers, targets and errors", "reference/semantics.md",
          {"modules/ir/base/": "cubist"}),
    Topic("kernels", "Kernels and control flow", "reference/language.md",
          {"dsl/thread/program/": "cubist", "dsl/thread/core/": "cubist"}),
    Topic("values", "Values and arithmetic", "reference/language.md",
          {"dsl/thread/values/": "cubist"}),
    Topic("tensors", "Tensors and memory in a kernel", "reference/language.md",
          {"dsl/thread/memory/": "cubist", "dsl/untyped/": "cubist.untyped"}),
    Topic("hardware", "Hardware instructions", "reference/hardware-instructions.md",
          {"dsl/thread/hardware/": "cubist"}),
    Topic("tiles", "Tiles, rings and roles", "reference/tiles.md", {"dsl/tile/": "cubist"}),
    Topic("runtime", "Devices, host tensors and files", "reference/runtime.md",
          {"modules/runtime/": "cubist", "modules/runtime/dlpack/": "cubist.dlpack",
           "modules/runtime/safetensors/": "cubist.safetensors"}),
    Topic("checking", "Verdicts, inspection and references", "reference/simulator.md",
          {"modules/sim/": "cubist", "dsl/inspect/": "cubist.inspect",
           "modules/reference/": "cubist.reference"}),
    Topic("matmul", "Matmul", "reference/matmul.md",
          {"kernels/matmul/": "cubist.kernels", "kernels/common/": "cubist.kernels"}),
    Topic("attention", "Attention", "reference/attention.md",
          {"kernels/attention/": "cubist.kernels"}),
    Topic("convolution", "Convolution", "reference/convolution.md",
          {"kernels/conv/": "cubist.kernels"}),
    Topic("memory-kernels", "Memory-bound kernels", "reference/memory-kernels.md",
          {"kernels/memory/": "cubist.kernels", "kernels/add_rms_norm/": "cubist.kernels"}),
    Topic("components", "Matmul components", "reference/components.md",
          {"kernels/components/": "cubist.kernels.components"}),
    Topic("operations", "Operations", "how-to/operations.md",
          {"dsl/operation/": "cubist.operation", "modules/operation/": "cubist.operation",
           "kernels/kernels.cppm": "cubist.kernels", "toolchain/cli/": "cubist.command"}),
    Topic("tuning", "Tuning", "how-to/tuning.md",
          {"modules/dispatch/": "cubist.dispatch", "kernels/tuning/": "cubist.kernels.tuning"}),
    Topic("graphs", "Graphs", "how-to/graphs.md",
          {"modules/graph/": "cubist.graph", "kernels/lowering/": "cubist.kernels.lowering"}),
)  # fmt: skip

# Modules that only Cubist's own code imports.
INTERNAL_MODULE = re.compile(r"cubist\.(kernels\.(fused|gemm_model)|reference\..*)")
INTERNAL_NAMESPACE = re.compile(r"\b(detail|ir|cuda|sim|graphs)::")

# A member whose signature has one of these is the language's own.
INTERNAL_TYPE = re.compile(
    r"\b(ir|cuda|sim|graphs)::|\bdetail::(Any\w+|Bundle|DescribedTile|FieldOf|LoadedProgram"
    r"|LoopBounds|ProblemPointer|Slots|TilePlace|holds_forms)\b"
)

# What else of namespace `detail` may stand in a signature. The index explains these.
HELPERS = {
    "AssignedOperand": "the right side of an assignment: a staged value or a host number",
    "Body": "a callable that takes and returns nothing",
    "CompileRequest": "a `Device`",
    "ExpandRequest": "a `Target`, or `ExpandOptions`",
    "FitsShape": "satisfied by a staged value of the same form, or a scalar to broadcast",
    "Handle": "the base of the language's objects, such as tensors, tiles and barriers",
    "Operand": "a staged value or a host number",
    "Operands": "satisfied by staged values and host numbers, of which at least one is staged",
    "Promoted": "a staged value whose integer type was widened, as C++ would widen it",
    "Returned": "its argument's type, made constant if it is a struct",
    "ReturnedFor": "the type of its argument's present value",
    "ScopeAt": "the kernel's `Scope`",
    "SizePair": "satisfied by two sizes, or by a size and a host integer",
    "StagedScalar": "satisfied by a `Value`, a `Var` of a number, or an element of a tensor",
    "TileFor": "the register tile of a tensor's element type",
    "TupleLike": "satisfied by a tuple, a pair or an array",
    "ValueFor": "a `Value`, or anything that converts to one",
    "is_var": "true of a `Var`",
    "ValueOrLineOf": "satisfied by a host number, a staged scalar or a `Line`",
}

INTRODUCTION = """\
# API reference

These pages give the declaration and the comment of every public name. All names are in namespace
`cubist`. A name that is not listed here is internal, and may change in any release.
`toolchain/api_reference.py` generates the pages from the module interfaces, with Doxygen.

Most functions of the language also take a last parameter, `Here here = {}`, which records the
caller's line for error reports. The declarations leave it out, along with attributes, destructors,
and the members that copy or move an object. A parameter's type that is a class's private alias,
such as `Left`, `Right` or `Assigned`, stands for any operand that converts to that class's value.
"""


@dataclass
class Entry:
    """One name at namespace level, or a few that read best together."""

    names: list[str]
    comment: str
    code: str
    file: str
    line: int
    is_type: bool = False
    preface: str = ""  # the comment of a namespace that starts here


def text(element: Element | None) -> str:
    return "" if element is None else " ".join("".join(element.itertext()).split())


def comment_of(element: Element) -> str:
    """Markdown, with each paragraph of text on one line."""
    examples: list[str] = []

    def markdown(part: Element) -> str:
        inner = (part.text or "") + "".join(markdown(each) + (each.tail or "") for each in part)
        if part.tag == "verbatim":
            examples.append(textwrap.dedent(inner).strip())
            return "\0"
        marks = {"computeroutput": f"`{inner}`", "ndash": "--", "mdash": "---", "sp": " "}
        return marks.get(part.tag, inner)

    parts = element.findall("briefdescription") + element.findall("detaileddescription")
    words = " ".join(" ".join(map(markdown, parts)).split())
    return re.sub(r" ?\0 ?", lambda _: f"\n\n```cpp\n{examples.pop(0)}\n```\n\n", words).strip()


def template_of(element: Element) -> str:
    if element.find("templateparamlist") is None:
        return ""

    def parameter(each: Element) -> str:
        default = text(each.find("defval"))
        named = f"{text(each.find('type'))} {text(each.find('declname'))}".strip()
        return f"{named} = {default}" if default else named

    return f"template <{', '.join(map(parameter, element.findall('templateparamlist/param')))}>\n"


def enum_code(enum: Element) -> str:
    values = [(text(each.find("name")), comment_of(each)) for each in enum.findall("enumvalue")]
    body = ", ".join(name for name, _ in values)
    if any(comment for _, comment in values):
        body = (
            "".join(f"\n{name},{comment and '  // '}{comment}" for name, comment in values) + "\n"
        )
    return f"enum class {text(enum.find('name'))} {{{body}}};"


def member_code(member: Element, namespace: str = "") -> str:
    name, kind = text(member.find("name")), member.get("kind")
    type_, arguments = text(member.find("type")), text(member.find("argsstring"))
    if kind == "enum":
        return enum_code(member)
    if name == "BOOST_HANA_DEFINE_STRUCT":
        return "\n".join(f"{a} {b};" for a, b in re.findall(r"\(([^()]+), *(\w+)\)", arguments))
    if kind == "typedef":
        is_hidden = INTERNAL_NAMESPACE.search(without_helpers(type_))
        return f"{template_of(member)}using {name} = {'/* unspecified */' if is_hidden else type_};"

    type_ = type_.removeprefix("constexpr")
    words = [word for word in ("static", "constexpr", "explicit") if member.get(word) == "yes"]
    words += ["virtual"] * (member.get("virt", "non-virtual") != "non-virtual")
    words += ["friend"] * (kind == "friend")
    arguments = re.sub(r"(, *|(?<=\())(const )?Here &?\w*=\{\}\)", ")", arguments)
    initializer = text(member.find("initializer"))
    if INTERNAL_NAMESPACE.search(initializer) or initializer == "{}":
        initializer = ""
    constraint = text(member.find("requiresclause"))
    constraint = constraint and f" requires {constraint}"
    declarator = f"{namespace}{name}{arguments}{constraint} {initializer}"
    return f"{template_of(member)}{' '.join(words)} {type_} {declarator};"


def without_helpers(code: str) -> str:
    return re.sub(rf"\bdetail::({'|'.join(HELPERS)})\b", r"\1", code)


def only_refuses(member: Element) -> bool:
    """Whether a function exists only to give a mistake a clear compile error."""
    body = member.find("location[@bodyend]")
    if body is None or member.get("kind") != "function":
        return False
    lines = (ROOT / body.attrib["bodyfile"]).read_text(encoding="utf-8").splitlines()
    source = "\n".join(lines[int(body.attrib["bodystart"]) - 1 : int(body.attrib["bodyend"])])
    return bool(re.match(r"[^;]*?\{\s*(static_assert\(\s*detail::never|refuse_assignment)", source))


def is_shown(member: Element, owner: str, code: str) -> bool:
    name, arguments = text(member.find("name")), text(member.find("argsstring"))
    copies = name in (owner, "operator=") and re.match(rf"\((const )?{owner} &&? ?\w*\)", arguments)
    return (
        member.get("prot") == "public"
        and not (name.startswith("~") or copies or arguments.endswith("=delete"))
        and not (member.get("kind") == "friend" and not arguments)
        and not name.startswith("Handle")
        and not only_refuses(member)
        and not INTERNAL_TYPE.search(code)
        and "For the DSL's own use" not in comment_of(member)
    )


def place_of(element: Element) -> tuple[str, int]:
    location = element.find("location")
    assert location is not None
    return location.attrib["file"], int(location.attrib["line"])


def commented(comment: str, code: str) -> str:
    if comment and not comment.endswith(".") and len(comment) + len(code) < 90:
        return f"{code}  // {comment}"
    lines = [f"// {line}".rstrip() for line in comment.splitlines() if not line.startswith("```")]
    return "\n".join(["", *lines, code, ""]) if comment else code


class Reader:
    """Doxygen's XML."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def compound(self, name: str) -> Element:
        compound = parse(self.folder / f"{name}.xml").find("compounddef")
        assert compound is not None
        return compound

    def operators_from(self, base: Element) -> Iterator[str]:
        """Those of a hidden base class, of its specialisations, and of their bases."""
        stem = base.get("refid", "none")
        for path in [*self.folder.glob(f"{stem}.xml"), *sorted(self.folder.glob(f"{stem}_3*.xml"))]:
            compound = self.compound(path.stem)
            for member in compound.iter("memberdef"):
                name, arguments = text(member.find("name")), text(member.find("argsstring"))
                if re.fullmatch(r"operator\W+", name) and not arguments.endswith("=delete"):
                    yield name.removeprefix("operator")
            for each in compound.findall("basecompoundref"):
                yield from self.operators_from(each)

    def class_code(self, compound: Element) -> str:
        qualified, bracket, specialised = text(compound.find("compoundname")).partition("<")
        name, kind = qualified.split("::")[-1], compound.attrib["kind"]
        head = f"{template_of(compound)}{kind} {name}{bracket}{specialised}"
        if (
            compound.find("location[@bodyfile]") is None
            or compound.find("location[@bodyend='-1']") is not None
        ):
            return f"{head};"
        bases = [
            each for each in compound.findall("basecompoundref") if each.get("prot") == "public"
        ]
        shown = [text(each) for each in bases if not INTERNAL_NAMESPACE.search(text(each))]
        members = []
        for member in compound.iter("memberdef"):
            if is_shown(member, name, code := member_code(member)):
                members.append((place_of(member), commented(comment_of(member), code)))
        for inner in compound.findall("innerclass"):
            nested = self.compound(inner.attrib["refid"])
            if inner.get("prot") == "public":
                members.append(
                    (place_of(nested), commented(comment_of(nested), self.class_code(nested)))
                )
        lines = [code for _, code in sorted(members, key=lambda member: member[0])]

        hidden = [each for each in bases if text(each) not in shown and "Handle<" not in text(each)]
        if operators := dict.fromkeys(op for each in hidden for op in self.operators_from(each)):
            lines.append(f"\n// Operators: {' '.join(operators)}")
        parents = ", ".join(("public " if kind == "class" else "") + each for each in shown)
        body = "\n".join(["public:"] * (kind == "class" and bool(lines)) + lines)
        return f"{head}{parents and ' : '}{parents} {{\n{body}\n}};"

    def exports(self, module: Element) -> Iterator[Entry]:
        classes = {text(inner) for inner in module.findall("innerclass")}
        for inner in module.findall("innerclass") + module.findall("innerconcept"):
            qualified = text(inner).partition("<")[0]
            name = qualified.removeprefix("cubist::")
            is_nested = qualified.rpartition("::")[0] in classes
            if name == qualified or is_nested or INTERNAL_NAMESPACE.search(name):
                continue
            compound = self.compound(inner.attrib["refid"])
            if inner.tag == "innerclass":
                code = self.class_code(compound)
            else:
                head, _, rule = text(compound.find("initializer")).partition("=")
                rule = (
                    "/* unspecified */"
                    if INTERNAL_NAMESPACE.search(without_helpers(rule))
                    else rule
                )
                code = f"{head.replace('cubist::op::', '')} = {rule};"
            yield Entry([name], comment_of(compound), code, *place_of(compound), is_type=True)
        for member in module.iter("memberdef"):
            name = text(member.find("qualifiedname")).removeprefix("cubist::")
            is_guide = member.get("kind") == "function" and not text(member.find("type"))
            if INTERNAL_NAMESPACE.search(name) or "< " in name or is_guide:
                continue
            code = member_code(member, name[: -len(text(member.find("name")))])
            if is_shown(member, "", code):
                is_type = member.get("kind") == "enum"
                yield Entry([name], comment_of(member), code, *place_of(member), is_type)

    def entries(self) -> list[Entry]:
        modules = [self.compound(path.stem) for path in sorted(self.folder.glob("module_*.xml"))]
        public = [m for m in modules if not INTERNAL_MODULE.fullmatch(text(m.find("compoundname")))]
        found = [entry for module in public for entry in self.exports(module)]
        found.sort(key=lambda entry: (entry.file, entry.line))
        for path in self.folder.glob("namespacecubist_*.xml"):
            namespace = self.compound(path.stem)
            prefix = text(namespace.find("compoundname")).removeprefix("cubist::") + "::"
            first = next((entry for entry in found if entry.names[0].startswith(prefix)), None)
            if first and (comment := comment_of(namespace)):
                first.preface = f"Namespace `{prefix[:-2]}`: {comment}"
        return found


def read_entries() -> list[Entry]:
    with tempfile.TemporaryDirectory() as folder:
        settings = f'{DOXYFILE}OUTPUT_DIRECTORY = "{folder}"\nWARN_LOGFILE = "{folder}/warnings"\n'
        subprocess.run(["doxygen", "-"], input=settings, text=True, cwd=ROOT, check=True)
        return Reader(Path(folder) / "xml").entries()


def merged(entries: list[Entry]) -> list[Entry]:
    """Overloads share a heading, and so do neighbours that have no comment."""
    result: list[Entry] = []
    for entry in entries:
        last = result[-1] if result and result[-1].file == entry.file else None
        name = entry.names[0]
        is_bare = last and not (last.comment or entry.comment or last.is_type or entry.is_type)
        if last and name in last.names:
            last.code += "\n" + commented(entry.comment, entry.code)
        elif last and is_bare and len(last.names) < 8 and ("::" in name) == ("::" in last.names[0]):
            last.names.append(name)
            last.code += "\n" + entry.code
        else:
            result.append(entry)
    return result


def format_code(entries: list[Entry]) -> None:
    separator = "\n\n// ----\n\n"
    code = separator.join(without_helpers(entry.code) for entry in entries).replace("cubist::", "")
    if unknown := re.search(r"\bdetail::\w+", code):
        sys.exit(f"a public signature has {unknown[0]}: add it to HELPERS or INTERNAL_TYPE")
    code = re.sub(r"(?<=\w)< ", "<", code)
    style = "{BasedOnStyle: InheritParentConfig, BreakTemplateDeclarations: MultiLine}"
    command = ["clang-format", f"--style={style}", f"--assume-filename={ROOT}/api.cpp"]
    done = subprocess.run(command, input=code, encoding="utf-8", stdout=subprocess.PIPE, check=True)
    for entry, piece in zip(entries, done.stdout.split(separator.strip() + "\n"), strict=True):
        entry.code = piece.strip()


def home_of(entry: Entry) -> tuple[Topic, str]:
    """The entry's topic, and its key among that topic's sources."""
    for topic in TOPICS:
        for start in sorted(topic.sources, key=len, reverse=True):
            if entry.file.startswith(start):
                return topic, start
    sys.exit(f"{entry.file} exports {entry.names[0]}, but no topic of {__file__} has that file")


def prose(comment: str) -> str:
    """Wraps the text, and escapes what Markdown would read as its own."""

    def paragraph(words: str) -> str:
        if words.startswith("```"):
            return words
        words = re.sub(r"(`[^`]*`)|([<*])", lambda found: found[1] or "\\" + found[2], words)
        return textwrap.fill(words, 100, break_long_words=False, break_on_hyphens=False)

    return "\n\n".join(map(paragraph, comment.split("\n\n")))


def anchor_of(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def topic_page(topic: Topic, entries: list[Entry], links: dict[str, str]) -> str:
    """Also notes in `links` where each name first stands."""
    parts = [
        f"# API reference: {topic.title[0].lower()}{topic.title[1:]}",
        "This page is generated from the module interfaces, by the conventions of "
        f"[the index](../api.md).\n[The manual](../../{topic.guide}) explains the subject.",
    ]
    taken = set()
    for file, group in itertools.groupby(entries, lambda entry: entry.file):
        in_file = list(group)
        module = topic.sources[home_of(in_file[0])[1]]
        section = Path(file).parent.name + "/" + Path(file).stem
        lines = (ROOT / file).read_text(encoding="utf-8").splitlines()
        opening = itertools.takewhile(lambda line: line.startswith("//"), lines)
        parts += [
            f"## {section}",
            prose(" ".join(line.lstrip("/ ") for line in opening)),
            f"From `import {module};`, in [`{file}`](../../../{file}).",
        ]
        for entry in in_file:
            heading = ", ".join(f"`{name}`" for name in entry.names)
            anchor = anchor_of(section if anchor_of(heading) in taken else heading)
            taken.add(anchor)
            for name in entry.names:
                links.setdefault(name, f"api/{topic.page}.md#{anchor}")
            parts += [f"### {heading}", prose(entry.preface), prose(entry.comment)]
            parts += [f"```cpp\n{entry.code}\n```"]
    return "\n\n".join(filter(None, parts)) + "\n"


def pages() -> dict[Path, str]:
    entries = merged(read_entries())
    format_code(entries)
    result = {}
    index = [
        INTRODUCTION.rstrip(),
        "A few signatures use helper types, which a program never names:",
    ]
    index.append("\n".join(f"- `{name}` is {meaning}." for name, meaning in HELPERS.items()))
    for topic in TOPICS:
        links: dict[str, str] = {}
        own = [entry for entry in entries if home_of(entry)[0] is topic]
        own.sort(key=lambda entry: list(topic.sources).index(home_of(entry)[1]))
        result[FOLDER / f"{topic.page}.md"] = topic_page(topic, own, links)
        names = sorted(links, key=lambda name: (name.lower(), name))
        index += [
            f"## [{topic.title}](api/{topic.page}.md)",
            ",\n".join(f"[`{name}`]({links[name]})" for name in names),
        ]
    return result | {INDEX: "\n\n".join(index) + "\n"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if a page is stale"
    )
    checks = parser.parse_args().check
    wanted = pages()
    present = {path: path.read_text(encoding="utf-8") for path in [INDEX, *FOLDER.glob("*.md")]}
    stale = [path for path in wanted | present if wanted.get(path) != present.get(path)]
    if checks and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"out of date: {names}\nRun toolchain/do exec python toolchain/api_reference.py")
    FOLDER.mkdir(exist_ok=True)
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path], encoding="utf-8")
        else:
            path.unlink()


if __name__ == "__main__":
    main()
