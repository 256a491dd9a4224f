"""Shows that the checks of the manual refuse the mistakes that they are for."""

from pathlib import Path

import check_examples
import check_links
import pytest

WITHOUT_ITS_INCLUDE = "```cpp\nimport cubist;\nstd::regex pattern;\n```\n"
WITH_A_GAP = """<!-- from: samples/01_vector_add.cpp -->
```cpp
int main() {
  constexpr int count = 1000;
```
"""


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (WITHOUT_ITS_INCLUDE, "page.md:3:"),
        ("<!-- given: int x -->\n```cpp\nx += 1;\n...\n```\n", "page.md:4:"),
        (WITH_A_GAP, "not consecutive lines"),
        ("```c\nint x;\n```\n", "nothing compiles this"),
        ("```console\n$ echo 1 2 3\n1 ... 4\n```\n", "printed\n1 2 3"),
        ("```console\n$ false\n...\n```\n", "`false` gave 1"),
        ("```python\nprint(\n```\n", "never closed"),
    ],
)
def test_a_wrong_example_is_refused(tmp_path: Path, text: str, fault: str) -> None:
    page = tmp_path / "page.md"
    page.write_text(text)
    (found,) = check_examples.faults_of([page])
    assert fault in found


def test_dead_links_and_lost_pages_are_refused(tmp_path: Path) -> None:
    folder = tmp_path / "docs/how-to"
    folder.mkdir(parents=True)
    (tmp_path / "README.md").write_text("# Top\n[a](docs/how-to/a.md)")
    (folder / "a.md").write_text("[1](../../README.md#top) [2](#no) [3](c.md) [4](../../..)")
    (folder / "b.md").write_text("")
    assert list(check_links.faults_of(tmp_path)) == [
        "docs/how-to/a.md: there is no #no",
        "docs/how-to/a.md: there is no c.md",
        "docs/how-to/a.md: there is no ../../..",
        "docs/how-to/b.md: no other page links to this one",
    ]
