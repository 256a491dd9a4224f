"""Tests how bench/against_triton.py counts lines and prints results. Needs ruff, and no GPU."""

import unittest
from pathlib import Path

from race import lines, report

ROOT = Path(__file__).resolve().parents[2]

CPP = """// A lesson.
module;
#include <vector>

export module samples.twice;

import cubist;

using namespace cubist;

export namespace samples {

/* Two
   lines. */
void twice(Scope& s, In<f32> x) {  // a remark
  // Another.
  s.print(
      "// is text here, as is /*");
}

}  // namespace samples
"""

TWIN = '''"""A twin."""
import triton

@triton.jit
def kernel(x, bias, n, HAS_BIAS=False, BLOCK=8):
    """Its docstring."""
    y = load(
        x,  # a remark
    )
    scaled = bias * 2
    if HAS_BIAS:
        y += 1
    elif n > 1:
        y += 2
    for i in range(n):
        if x.ndim == 4:
            y += 3
    step = 4 if HAS_BIAS else 5
    store(y, bias, step, scale=bias + 1)
    return y, bias
'''

PRUNED = """@triton.jit
def kernel(x, n, BLOCK=8):
    y = load(x)
    if n > 1:
        y += 2
    step = 5
    store(y, step)
    return (y,)
"""


class Lines(unittest.TestCase):
    def test_cpp_has_only_its_code_counted(self) -> None:
        self.assertEqual(lines.count_cpp(CPP), 4)

    def test_python_has_only_its_code_counted(self) -> None:
        self.assertEqual(lines.count_python(TWIN, {}), 14)

    def test_python_is_wrapped_where_cpp_is(self) -> None:
        self.assertIn(f"ColumnLimit: {lines.WIDTH}\n", (ROOT / ".clang-format").read_text())
        self.assertEqual(lines.count_python(f"f({'x' * (lines.WIDTH - 3)})", {}), 1)
        self.assertEqual(lines.count_python(f"f({'x' * (lines.WIDTH - 2)})", {}), 3)

    def test_a_twin_loses_the_features_that_the_sample_lacks(self) -> None:
        lacks = {"HAS_BIAS": False, "bias": None, ".ndim": None}
        self.assertEqual(lines.format_python(TWIN, lacks), PRUNED)

    def test_no_sample_is_longer_than_a_twin_of_ours(self) -> None:
        twins = list((ROOT / "bench/race/twins").glob("[a-z]*.py"))
        self.assertTrue(twins)
        for twin in twins:
            with self.subTest(twin.stem):
                ours = lines.count_cpp((ROOT / f"samples/tiles/{twin.stem}.cppm").read_text())
                self.assertLessEqual(ours, lines.count_python(twin.read_text(), {}))


class Results(unittest.TestCase):
    def test_the_summary_counts_a_sample_once_and_names_failures(self) -> None:
        a = {"name": "a", "lines": 10, "peer_lines": 20}
        b = {"name": "b", "lines": 5, "peer_lines": 30, "ratio": None, "failed": "a fault"}
        self.assertEqual(
            report.summary([a | {"ratio": 0.5}, a | {"ratio": 8}, b]),
            "Lines: 15 to the twins' 50, or 0.30 of them. The twin's time over ours: 2.00 as a "
            "geometric mean of 2 rows, and 0.50 at the least. Rows that FAILED: 1.",
        )


if __name__ == "__main__":
    unittest.main()
