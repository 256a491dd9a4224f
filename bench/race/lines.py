"""Counts formatted lines of code. docs/explanation/benchmarks.md gives the rules."""

import ast
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping

WIDTH = 100  # that of .clang-format

_CPP_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_CPP_PREAMBLE = re.compile(r"#include\b|(export )?(module|import|namespace)\b|using namespace\b")


def count_cpp(source: str) -> int:
    """For a file that clang-format has laid out, as the lint sees to."""
    source = re.sub(r"(?m)^}  // namespace.*", "", source)
    code = _CPP_TEXT.sub(lambda found: found[0] if found[0][0] == '"' else "", source)
    return sum(bool(line.strip()) and not _CPP_PREAMBLE.match(line) for line in code.splitlines())


class _Pruner(ast.NodeTransformer):
    """Removes docstrings, imports, and whatever serves only the names in `lacks`."""

    def __init__(self, lacks: Mapping[str, object]) -> None:
        self.lacks = lacks

    def mentions(self, node: ast.AST) -> bool:
        name = getattr(node, "id", None) or getattr(node, "arg", None)
        if isinstance(node, ast.Attribute):
            name = f".{node.attr}"
        elif isinstance(node, ast.Constant):
            name = repr(node.value)
        return name in self.lacks or any(map(self.mentions, ast.iter_child_nodes(node)))

    def decide(self, test: ast.expr) -> bool | None:
        """The test's result, if the lacking names settle it."""
        code = compile(ast.Expression(test), "<test>", "eval")
        try:
            return bool(eval(code, {"__builtins__": {}}, dict(self.lacks)))
        except (NameError, AttributeError, TypeError):
            return None

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        taken = self.decide(node.test)
        node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        if taken is not None:
            return node.body if taken else node.orelse
        return node if node.body and not self.mentions(node.test) else node.orelse

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        taken = self.decide(node.test)
        self.generic_visit(node)
        return node if taken is None else node.body if taken else node.orelse

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        with_defaults = node.args[len(node.args) - len(node.defaults) :]
        pairs = zip(with_defaults, node.defaults, strict=True)
        node.defaults = [default for name, default in pairs if not self.mentions(name)]
        node.args = [name for name in node.args if not self.mentions(name)]
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.args = [argument for argument in node.args if not self.mentions(argument)]
        node.keywords = [keyword for keyword in node.keywords if not self.mentions(keyword)]
        return node

    def visit_Tuple(self, node: ast.Tuple) -> ast.AST:
        self.generic_visit(node)
        node.elts = [element for element in node.elts if not self.mentions(element)]
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in statements:
            is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            if is_text or isinstance(statement, ast.Import | ast.ImportFrom):
                continue
            if isinstance(statement, ast.If):
                left = self.visit_If(statement)
                kept += left if isinstance(left, list) else [statement]
            elif isinstance(statement, ast.FunctionDef | ast.For | ast.While | ast.With):
                body, statement.body = self.block(statement.body), []
                self.generic_visit(statement)
                statement.body = body
                kept += [statement] if body else []
            elif not self.mentions(self.visit(statement)):
                kept.append(statement)
        return kept


def format_python(source: str, lacks: Mapping[str, object]) -> str:
    """What is counted of `source`. It is printed afresh, so its author's line breaks are lost."""
    tree = ast.parse(source)
    tree.body = _Pruner(lacks).block(tree.body)
    ruff = ["ruff"] if shutil.which("ruff") else [sys.executable, "-m", "ruff"]
    command = [*ruff, "format", "--isolated", "--no-cache", f"--line-length={WIDTH}", "-"]
    return subprocess.check_output(command, input=ast.unparse(tree), text=True)


def count_python(source: str, lacks: Mapping[str, object]) -> int:
    return sum(bool(line.strip()) for line in format_python(source, lacks).splitlines())
