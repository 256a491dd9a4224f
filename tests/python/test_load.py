"""`cubist.load`. Most cases share one build of loaded_kernels.cpp.

Where there is no compiler, CUBIST_TEST_LOADABLES names a folder of built files, FILE's stem + .so.
"""

import concurrent.futures
import copy
import enum
import os
import pickle
import re
import subprocess
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pytest

import cubist

Tensor = Any  # PyTorch's, which need not be installed
Shape = int | tuple[int, ...]

SOURCE = Path(__file__).with_name("loaded_kernels.cpp")
SAMPLES = Path(__file__).parents[2] / "samples"
BUILT = os.environ.get("CUBIST_TEST_LOADABLES")
compiles = pytest.mark.skipif(BUILT is not None, reason="there is no compiler")


def load(path: Path) -> cubist.Kernels:
    return cubist.load(Path(BUILT, path.stem + ".so") if BUILT else path)


@pytest.fixture(scope="module")
def kernels() -> cubist.Kernels:
    return load(SOURCE)


@pytest.fixture
def torch() -> ModuleType:
    module: ModuleType = pytest.importorskip("torch")
    return module


def floats(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.float32)


def aligned(shape: Shape, dtype: type) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 16, np.uint8)
    return memory[-memory.ctypes.data % 16 :][:size].view(dtype).reshape(shape)


def written(
    kernel: cubist.LoadedKernel, *values: object, count: int = 7, **named: object
) -> list[int]:
    out = np.zeros(count, np.int64)
    kernel(out, *values, **named)
    return out.tolist()


def knowledge(
    kernel: cubist.LoadedKernel, x: np.ndarray, unused: int = 0, **named: object
) -> dict[str, int]:
    out = np.zeros(7, np.int64)
    kernel(x, out, unused, **named)
    names = ("expansion", "size", "rank", "alignment", "rows", "width", "stride")
    return dict(zip(names, out.tolist(), strict=True))


def line_of(words: str) -> int:
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if words in line)


@pytest.mark.parametrize("count", [0, 1, 48, 100, 257])
def test_a_function_runs_on_any_length(kernels: cubist.Kernels, count: int) -> None:
    x, y, total = floats(count), floats(2 * count)[::2], np.zeros(count, np.float32)
    kernels.add(x, y, total)
    np.testing.assert_array_equal(total, x + y)


def test_arguments_go_by_position_or_name_and_have_their_defaults(kernels: cubist.Kernels) -> None:
    x, out = floats(5), np.zeros(5, np.float32)
    kernels.affine(x, out)
    np.testing.assert_array_equal(out, x * 2.5)
    kernels.affine(bias=x + 1, factor=np.float32(-1), out=out, in_=x)
    np.testing.assert_array_equal(out, np.ones(5))
    kernels.affine(x, out, 3, None)
    np.testing.assert_array_equal(out, x * 3)


def test_host_parameters_are_constants(kernels: cubist.Kernels) -> None:
    sign = enum.Enum("sign", "minus plus")
    assert written(kernels.constants, 9) == [9, 1, -3, -1, 2, 3, -1]
    assert written(kernels.constants, 255, False, 4, "plus", "f64", "", 6) == [
        255,
        0,
        8,
        1,
        8,
        0,
        6,
    ]
    assert written(kernels.constants, np.int8(1), sign=sign.plus, type=np.uint8)[3:5] == [1, 1]
    assert written(kernels.constants, 1, sign=-1)[3] == -1


def test_a_struct_counts_as_its_fields(kernels: cubist.Kernels) -> None:
    x = floats(200)
    for named, count in ({}, 64), ({"each": 3}, 96), ({"threads": 64, "each": 3}, 192):
        y = np.zeros(200, np.float32)
        kernels.structs(x, 2.0, y, **named)
        np.testing.assert_array_equal(y, np.where(x < count, 2 * x, 0))


def test_instances_lambdas_and_qualified_names_are_kernels(kernels: cubist.Kernels) -> None:
    big, ones = np.zeros(3, np.uint64), np.zeros(3, np.float32)
    kernels.fill_u64(big, 2**64 - 1)
    kernels.fill_ones(ones)
    assert (big.tolist(), ones.tolist()) == ([2**64 - 1] * 3, [1] * 3)
    assert written(kernels["first::which"], count=1) == [1]
    assert written(kernels["Second::which"], count=1) == [2]
    assert {"add", "first::which"} <= set(dir(kernels)) and "put" not in dir(kernels)


def test_an_export_wins_and_its_first_program_to_accept_runs(kernels: cubist.Kernels) -> None:
    assert [written(kernels.mark, count=n)[0] for n in (4, 6, 4, 2)] == [1, 2, 1, 2]
    with pytest.raises(cubist.InputError, match=r"extent 0 of \w+ is 3.*multiple of 2"):
        kernels.mark(marks=np.zeros(3, np.int64))
    with pytest.raises(cubist.InputError, match="is an export"):
        kernels.mark.exact()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ad", "no kernel named ad; it has mark, add, affine"),
        ("main", "no kernel named main"),
        ("put", rf"cpp:{line_of('void put')}: .*'values' is a const std::vector.*call it from"),
        ("twice", "returns a value"),
        ("clear", "may change its parameter 'total'"),
        ("fill", "is a template; name an instance"),
        ("overloaded", "give each overload a name of its own"),
        ("which", r'kernels\["first::which"\]'),
    ],
)
def test_a_name_that_is_no_kernel_says_why(kernels: cubist.Kernels, name: str, words: str) -> None:
    assert not hasattr(kernels, name)
    with pytest.raises(AttributeError, match=words):
        getattr(kernels, name)


def test_a_program_assumes_types_ranks_alignment_and_multiples(kernels: cubist.Kernels) -> None:
    def facts(x: np.ndarray) -> list[int]:
        known = knowledge(kernels.knowledge, x)
        return [known[name] for name in ("size", "rank", "alignment", "rows", "width", "stride")]

    # A width is its known divisor, and a negative stride is that of a dynamic one.
    assert facts(aligned((3, 32), np.float32)) == [4, 2, 16, -1, 16, 1]
    assert facts(aligned((1, 2, 24), np.float16)) == [2, 3, 16, 1, 8, 1]
    assert facts(aligned(8, np.float32)[1:]) == [4, 1, 4, -1, 1, 1]
    assert facts(aligned((32, 7), np.int8).T) == [1, 2, 16, -1, 16, -1]
    assert facts(aligned((2, 7, 32), np.int8).transpose(0, 2, 1)) == [1, 3, 16, -1, 1, -16]
    assert facts(aligned((2, 32, 7), np.int8).T) == [1, 3, 16, -1, 1, -16]
    assert facts(aligned((5, 16), np.float64)[:, 0]) == [8, 1, 16, -1, 1, -16]


def test_a_new_shape_or_scalar_of_a_known_class_is_not_expanded_again(
    kernels: cubist.Kernels,
) -> None:
    def expansion(shape: Shape, unused: int = 0) -> int:
        return knowledge(kernels.knowledge, aligned(shape, np.int32), unused)["expansion"]

    first = expansion((3, 32))
    assert expansion((77, 4096), unused=5) == first
    assert expansion((3, 33)) > first
    assert expansion((5, 16)) == first


def test_only_an_extent_that_the_kernel_needs_is_static(kernels: cubist.Kernels) -> None:
    def known(shape: Shape) -> dict[str, int]:
        return knowledge(kernels.knowledge, aligned(shape, np.int16), needs_width=True)

    first, wider = known((3, 77)), known((3, 99))
    assert (first["rows"], first["width"], wider["width"]) == (-1, 77, 99)
    assert wider["expansion"] == first["expansion"] + 1
    assert known((1001, 77)) == first


def test_exact_makes_every_extent_static(kernels: cubist.Kernels) -> None:
    exact = kernels.knowledge.exact()
    assert exact is kernels.knowledge.exact()
    for rows in 3, 5, 3:
        known = knowledge(exact, aligned((rows, 60), np.float32)[:, ::3])
        assert (known["rows"], known["width"], known["stride"]) == (rows, 20, 3)


def test_the_cache_drops_the_programs_that_were_used_longest_ago(kernels: cubist.Kernels) -> None:
    def expansion(rows: int) -> int:
        return knowledge(kernels.knowledge.exact(), np.zeros(rows, np.uint8))["expansion"]

    stale, busy = expansion(2), expansion(3)
    for rows in range(4, 1100):
        expansion(rows)
        assert rows % 100 != 0 or expansion(3) == busy
    assert expansion(2) != stale


def test_one_array_is_input_and_output_only_where_that_is_allowed(kernels: cubist.Kernels) -> None:
    x, y = floats(70), floats(70)
    with pytest.raises(cubist.InputError, match=r"'sum' is written.*'x'.*in_place_with"):
        kernels.add(x, y, x)
    accumulate = kernels.add.in_place_with(sum="x")
    accumulate(x, y, x)
    np.testing.assert_array_equal(x, 2 * y)
    with pytest.raises(cubist.InputError, match="the very same view"):
        accumulate(x[1:], y[1:], x[:-1])
    with pytest.raises(cubist.InputError, match="does not write 'x'"):
        kernels.add.in_place_with(x="sum")
    with pytest.raises(cubist.InputError, match="no tensor named 'z'"):
        kernels.add.in_place_with(sum="z")


def test_a_kernel_can_allocate_and_return_its_outputs(kernels: cubist.Kernels) -> None:
    x = floats(6)
    affine = kernels.affine.returning(out="in_")
    np.testing.assert_array_equal(affine(x[::2]), x[::2] * 2.5)
    np.testing.assert_array_equal(affine(x, 2, bias=x), x * 3)
    constants = kernels.constants.returning(out=lambda text: np.empty(4 + len(text), np.int64))
    assert constants(5).tolist() == [5, 1, -3, -1, 2, 3, -1]
    with pytest.raises(TypeError, match=r"affine\(in_, factor, bias\) needs 'in_'"):
        affine(factor=1)
    with pytest.raises(TypeError, match="has 'out' already"):
        affine(x, out=x)
    with pytest.raises(cubist.InputError, match="can return its Out parameters: out"):
        kernels.affine.returning(bias="in_")
    with pytest.raises(cubist.InputError, match="made from 'x'"):
        kernels.affine.returning(out="x")


def test_a_race_is_an_exception_with_the_files_lines(kernels: cubist.Kernels) -> None:
    x, y = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    with pytest.raises(cubist.HazardError) as caught:
        kernels.reverse(x, y, has_bug=True)
    assert (caught.value.kernel, caught.value.buffer) == ("reverse", "buffer")
    for access in "// the write", "// the read":
        assert f"loaded_kernels.cpp:{line_of(access)}" in caught.value.report
    kernels.reverse(x, y, has_bug=False)
    np.testing.assert_array_equal(y, x[::-1])


X = floats(4)
OUT = np.zeros(7, np.int64)


@pytest.mark.parametrize(
    ("name", "values", "error", "words"),
    [
        ("add", (X, X.astype("f8"), +X), ValueError, "add: .*'y' must be a rank-1 tensor of f32"),
        ("add", (X, X[None], +X), ValueError, r"'y' .* but is the tensor f32\[1, 4\]"),
        ("add", (X, X[:3], +X), ValueError, "add: .*x and y must have 4 elements"),
        ("add", (X, None, +X), TypeError, "'y'"),
        ("add", (X, X), TypeError, "needs 'sum'"),
        ("affine", (X, +X, "2"), TypeError, "'factor' must be a scalar f32, but has the type str"),
        ("affine", (X, +X, X), TypeError, "'factor' must be a scalar f32"),
        ("affine", (X, +X, 1e60), ValueError, "'factor' is a scalar f32, which cannot hold"),
        ("constants", (OUT, 256), ValueError, "'small' must be a constant u8, but is 256"),
        ("constants", (OUT, 1.5), ValueError, "but is the float 1.5"),
        ("constants", (OUT, 2**64), ValueError, "more than 64 bits"),
        ("constants", (OUT, None), TypeError, "'small'"),
        ("constants", (OUT, 1, 2), ValueError, "'flag' must be a constant bool"),
        ("constants", (OUT, 1, True, 1e60), ValueError, "'real' must be a constant f32"),
        ("constants", (OUT, 1, True, 1, "times"), ValueError, "one of 'minus', 'plus'"),
        ("constants", (OUT, 1, True, 1, 0), ValueError, "one of 'minus', 'plus', but is 0"),
        ("throws", (+X, True), cubist.ExpansionError, r"cpp:\d+: throws .*no such width"),
        ("throws", (+X, False), cubist.ExpansionError, "no std::exception"),
    ],
)
def test_a_wrong_call_raises_one_clear_exception(
    kernels: cubist.Kernels,
    name: str,
    values: tuple[object, ...],
    error: type[Exception],
    words: str,
) -> None:
    with pytest.raises(error, match=words):
        kernels[name](*values)


def test_threads_share_a_kernel(kernels: cubist.Kernels) -> None:
    def total(count: int) -> float:
        out = np.zeros(count, np.float32)
        kernels.add.exact()(floats(count), floats(count), out)
        return float(out.sum())

    counts = [count for count in range(2, 12) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, counts)) == [count * (count - 1) for count in counts]


TEXT = """#include <vector>
#include "number.h"
import cubist;
using namespace cubist;
void number(Scope& s, Out<i64> out) {
  s.grid(1, 32);
  s.if_(s.thread_index() == 0, [&] { out(0) = NUMBER + OFFSET; out(1) = 0; });
}
void cubist_exports(Exports& exports, const std::vector<Dimension>& extents) {
  exports.add("shaped", number, shape(extents[0]));
}
"""


@compiles
def test_text_has_its_options_and_lines_and_loads_afresh_after_an_edit(tmp_path: Path) -> None:
    folder = tmp_path / "a 'folder"
    folder.mkdir()
    options: dict[str, Any] = {"include_dirs": [folder], "defines": {"OFFSET": "2 * 3"}}
    (folder / "number.h").write_text("#define NUMBER 10\n")
    before = cubist.load(TEXT, **options)
    assert cubist.load(TEXT, **options) is before
    with pytest.raises(AttributeError, match="load it with shapes"):
        before.shaped()
    with pytest.raises(cubist.HazardError) as caught:
        written(before.number, count=1)
    assert re.search(r"text_\w+\.cpp:7", caught.value.report)

    (folder / "number.h").write_text("#define NUMBER 20\n")
    after = cubist.load(TEXT, **options, shapes=[(2,), (3,)])
    assert (written(before.number)[0], written(after.number)[0]) == (16, 26)
    assert written(after.shaped, count=3)[0] == 26
    with pytest.raises(cubist.InputError, match="is 4, but the kernel was expanded for 3"):
        written(after.shaped, count=4)


@compiles
def test_a_file_that_does_not_compile_raises_clangs_words_and_prints_nothing(
    tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    path = tmp_path / "broken.cpp"
    path.write_text("int one() {\n  return two;\n}\n")
    with pytest.raises(cubist.CompileError, match=r"broken\.cpp:2:10: error: use of undeclared"):
        cubist.load(path)
    assert capfd.readouterr() == ("", "")


@compiles
def test_a_file_with_no_kernel_says_what_one_is() -> None:
    with pytest.raises(AttributeError, match="a function whose first parameter is Scope&"):
        cubist.load("int one = 1;").one()


def test_division_by_zero_and_assert_are_exceptions(kernels: cubist.Kernels) -> None:
    y = np.zeros(2, np.int32)
    for parts, code, words in (0, "100 / parts", "division by zero"), (-1, "assert(", ">= 0"):
        with pytest.raises(cubist.ExpansionError, match=rf"\.cpp:{line_of(code)}: .*{words}"):
            kernels.shares(y, parts)
    kernels.shares(y, 5)
    assert y.tolist() == [20, 20]


@compiles
def test_division_by_zero_in_an_export_is_an_exception() -> None:
    text = """import cubist;
    void part(cubist::Scope& s, int parts) { s.grid(8 / parts, 32); }
    void cubist_exports(cubist::Exports& exports, const std::vector<cubist::Dimension>& shape) {
      const int parts = static_cast<int>(*shape[0].value);
      exports.add("some", expand(exports.target(), [&](cubist::Scope& s) { part(s, parts); }));
    }"""
    with pytest.raises(cubist.ExpansionError, match=r"\.cpp:3: integer division by zero"):
        cubist.load("#include <vector>\n" + text, shapes=[(0,)])
    cubist.load("#include <vector>\n" + text, shapes=[(2,)]).some()


def test_help_shows_defaults_and_pickling_is_refused(kernels: cubist.Kernels) -> None:
    assert "parts: a constant i32 (default: 4)" in kernels.shares.__doc__
    assert copy.deepcopy(kernels) is kernels
    for loaded in kernels, kernels.square, kernels.square.returning(y="x"):
        with pytest.raises(TypeError, match=r"cannot be pickled; call cubist\.load"):
            pickle.dumps(loaded)


@compiles
def test_a_global_variable_that_throws_is_an_exception() -> None:
    with pytest.raises(cubist.InputError, match="initialiser of a global variable threw: stoi"):
        cubist.load('#include <string>\nconst int width = std::stoi("wide");')


@pytest.mark.parametrize(
    "name", ["", "kernel.cpp", "kernel", "kernels/{name}.cpp", "my kernel.cpp\n"]
)
def test_a_misspelt_name_is_not_compiled_as_text(name: str) -> None:
    with pytest.raises(FileNotFoundError):
        cubist.load(name)


@compiles
def test_a_built_file_loads_with_no_compiler(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    path = tmp_path / "kernels.so"
    command = Path(cubist.__file__).parent / "_package" / "bin" / "cubist"
    subprocess.run([command, "build", SOURCE, "--loadable", "-o", path], check=True)
    monkeypatch.setattr(subprocess, "Popen", None)
    whole = path.read_bytes()
    path.write_bytes(whole + b"\0")  # so that it is not the one that this process has loaded
    built = cubist.load(path)

    path.write_bytes(whole[: len(whole) // 2])
    assert written(built.constants, 9)[0] == 9
    with pytest.raises(cubist.InputError, match="cut short"):
        cubist.load(path)
    path.write_bytes(whole.replace(b"cubist_list_kernels", b"another_symbol_name"))
    with pytest.raises(cubist.InputError, match=r"kernels\.so: it was not made by"):
        cubist.load(path)
    path.write_bytes(re.sub(rb"CUBIST_[0-9a-f]{4}", b"CUBIST_else", whole))
    with pytest.raises(cubist.InputError, match="built for another version of Cubist"):
        cubist.load(path)


@pytest.mark.torch
def test_torch_tensors_run_eagerly_and_compiled(
    kernels: cubist.Kernels, torch: ModuleType, device: str
) -> None:
    def twice(x: Tensor) -> Tensor:
        total, half = torch.empty_like(x), torch.empty_like(x)
        kernels.add(x, x, total)
        kernels.affine(total, half, factor=0.5)
        return half + total

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    for function, count in (twice, 33), (compiled, 33), (compiled, 48):
        x = torch.randn(count, device=device)
        torch.testing.assert_close(function(x), 3 * x)


@pytest.mark.torch
def test_a_kernel_takes_its_backward_in_a_line(
    kernels: cubist.Kernels, torch: ModuleType, device: str
) -> None:
    square = kernels.square.with_backward(kernels.square_backward)
    for kernel in square, square.exact():
        x = torch.randn(9, device=device, requires_grad=True)
        y = torch.empty(9, device=device)
        kernel(x, y)
        y.sum().backward()
        torch.testing.assert_close(x.grad, 2 * x.detach())


@pytest.mark.torch
def test_a_functional_kernel_trains_eagerly_and_compiled(
    kernels: cubist.Kernels, torch: ModuleType, device: str
) -> None:
    square = kernels.square.returning(y="x").with_backward(kernels.square_backward)

    def loss(x: Tensor) -> Tensor:
        return square(square(x)).sum()

    for function in loss, torch.compile(loss, fullgraph=True, backend="aot_eager"):
        x = torch.randn(9, device=device, requires_grad=True)
        function(x).backward()
        torch.testing.assert_close(x.grad, 4 * x.detach() ** 3)


@pytest.mark.torch
@pytest.mark.gpu
def test_a_cuda_graph_replays_a_kernel(kernels: cubist.Kernels, torch: ModuleType) -> None:
    x, total = torch.ones(1234, device="cuda"), torch.zeros(1234, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.add.exact()(x, x, total)  # its first call, which compiles
    x.fill_(4)
    graph.replay()
    assert total.eq(8).all()


@pytest.mark.torch
def test_the_softmax_lesson_runs_unchanged(torch: ModuleType, device: str) -> None:
    softmax = load(SAMPLES / "tiles" / "softmax.cppm").softmax_kernel
    for shape in (7, 77), (3, 1000), (9, 77):
        x = torch.randn(shape, device=device).bfloat16()
        y = torch.empty_like(x)
        softmax(x, y)
        torch.testing.assert_close(y, x.float().softmax(1).bfloat16())


@pytest.mark.torch
def test_the_tma_and_wgmma_lesson_runs_unchanged(torch: ModuleType, device: str) -> None:
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs Hopper")
    matmul = load(SAMPLES / "tiles" / "matmul.cppm").matmul_kernel
    a, weight = (torch.randint(-2, 3, (n, 72), device=device).bfloat16() for n in (130, 136))
    for b in weight.T, weight.T.contiguous():
        d = torch.empty(130, 136, dtype=torch.bfloat16, device=device)
        matmul(a, b, d)
        assert torch.equal(d, (a.float() @ b.float()).bfloat16())


@pytest.mark.torch
def test_an_exported_operation_takes_any_count_of_rows(torch: ModuleType, device: str) -> None:
    quantise = load(SAMPLES / "operation" / "exports.cpp").quantise
    for rows in 3, 10:
        x = torch.randn(rows, 256, device=device).bfloat16()
        codes = torch.empty(rows, 256, dtype=torch.float8_e4m3fn, device=device)
        scales = torch.empty(rows, device=device)
        quantise(x, codes, scales, least_max=1e-4)
        torch.testing.assert_close(scales, x.float().abs().amax(1) / 448)
        torch.testing.assert_close(
            codes.float() * scales[:, None], x.float(), rtol=2**-4, atol=1e-4
        )
