"""What the manual's own check cannot: its PyTorch page, and its table of the operations."""

import os
import re
import sys
import types
from pathlib import Path

import pytest

import cubist

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_lists_every_parameter() -> None:
    page = (DOCS / "reference/python.md").read_text()
    for operation in cubist._signatures.operations:
        row = re.search(rf"^\| `{operation.name}\((.*?)\)` \|(.*?\|.*?)\|", page, re.MULTILINE)
        assert row, operation.name
        names = [each.name for each in operation.parameters if each.access != "out"]
        assert [*re.findall(r"\w+", f"{row[1]} {row[2]}"), "out_dtype"] == names


def test_help_leads_to_each_operations_page() -> None:
    for operation in cubist._signatures.operations:
        path = re.search(r"/(reference/\S+\.md)", getattr(cubist, operation.name).__doc__)
        assert path and operation.name in (DOCS / path[1]).read_text()


@pytest.mark.torch
@pytest.mark.skipif("CUBIST_TEST_LOADABLES" in os.environ, reason="there is no compiler")
def test_the_pytorch_page_runs(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    page = (DOCS / "how-to/pytorch.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", types.ModuleType("page"))
    names = vars(sys.modules["page"])
    for language, code in blocks:
        if language == "cpp":
            Path(code.split()[1]).write_text(code)
        else:
            exec(code, names)
    assert "load_layer" in names
