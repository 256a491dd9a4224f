"""Each operation's values against NumPy in f64, on each kind of array."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytest
from conftest import Kind

import cubist

generator = np.random.default_rng(1)


def normal(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return generator.standard_normal(shape).astype(dtype)


def half(*shape: int) -> np.ndarray:
    return normal(*shape, dtype=np.float16)


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm(x: np.ndarray, eps: float = 1e-5) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def swiglu(z: np.ndarray) -> np.ndarray:
    gate, up = np.split(z, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def windows(x: np.ndarray, size: int, stride: int, padding: int) -> np.ndarray:
    """[N, P, Q, C, R, S]"""
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    every = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    return every[:, ::stride, ::stride]


def causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    queries, keys = scores.shape[-2:]
    scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    return softmax(scores) @ v, np.log(np.exp(scores).sum(-1))


@dataclass
class Case:
    operation: str
    arrays: dict[str, np.ndarray]
    exact: Callable[..., Any]
    settings: dict[str, Any] = field(default_factory=dict)
    dtype: type | None = None  # of the first result, unless it is that of the first array


CASES = [
    Case("matmul", {"a": half(33, 64), "b": half(64, 40)}, lambda a, b: a @ b),
    Case("matmul", {"a": normal(2, 5, 7), "b": normal(7, 3)}, lambda a, b: a @ b),
    Case(
        "matmul",
        {"a": normal(5, 7), "b": normal(7, 3), "c": normal(5, 3)},
        lambda a, b, c: 0.5 * a @ b + c,
        {"alpha": np.float32(0.5)},
    ),
    Case(
        "matmul",
        {"a": half(9, 32), "b": half(32, 16), "bias": normal(16)},
        lambda a, b, bias: swiglu(a @ b + bias),
        {"epilogue": "swiglu", "out_dtype": "f32"},
        np.float32,
    ),
    Case("softmax", {"x": normal(2, 3, 101)}, softmax),
    Case("softmax", {"x": normal(0, 8)}, lambda x: x),
    Case(
        "layer_norm",
        {"x": normal(5, 96), "weight": normal(96), "bias": normal(96)},
        lambda x, weight, bias: rms_norm(x - x.mean(-1, keepdims=True), 0.5) * weight + bias,
        {"eps": 0.5},
    ),
    Case("rms_norm", {"x": half(5, 96)}, rms_norm),
    Case(
        "add_rms_norm",
        {"x": normal(5, 96), "residual": normal(5, 96)},
        lambda x, residual: (rms_norm(x + residual), x + residual),
    ),
    Case("sum", {"x": normal(300)}, lambda x: x.sum()),
    Case("reduce", {"x": normal(6, 50)}, lambda x: x.mean(0), {"reduction": "mean", "axis": 0}),
    Case(
        "reduce",
        {"x": normal(6, 50)},
        lambda x: x.argmax(-1),
        {"reduction": "argmax", "out_dtype": np.int32},
        np.int32,
    ),
    Case("scan", {"x": normal(3, 70)}, lambda x: x.cumsum(-1) - x, {"exclusive": True}),
    Case("gelu", {"x": normal(77)}, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
    Case("convert", {"x": normal(7, 9)}, lambda x: x, {"out_dtype": "float16"}, np.float16),
    Case(
        "pool",
        {"x": normal(2, 7, 7, 8)},
        lambda x: windows(x, 3, 2, 1).mean((-1, -2)),
        {"pooling": "average", "window": 3, "stride": (2, 2), "padding": [1, 1]},
    ),
    Case(
        "attention",
        {"q": half(1, 2, 20, 64), "k": half(1, 1, 30, 64), "v": half(1, 1, 30, 64)},
        causal_attention,
        {"causal": True, "log_sum_exp": True},
    ),
    Case(
        "conv2d",
        {"x": normal(2, 6, 6, 4), "weight": normal(8, 3, 3, 4)},
        lambda x, weight: np.einsum("npqcrs,krsc->npqk", windows(x, 3, 2, 1), weight),
        {"stride": 2, "padding": 1},
    ),
]


def assert_close(found: np.ndarray, exact: np.ndarray, inputs: type = np.float32) -> None:
    """Within a few roundings of the largest element, in the coarser of the two types."""
    assert found.shape == np.shape(exact)
    is_half = np.float16 in (found.dtype, inputs)
    tolerance = (2**-10 if is_half else 2**-20) * np.abs(exact).max(initial=0)
    np.testing.assert_allclose(found, exact, rtol=0, atol=tolerance)


def test_every_operation_has_a_case() -> None:
    assert {case.operation for case in CASES} == set(cubist._operations.__all__)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.operation)
def test_values(case: Case, kind: Kind) -> None:
    arrays = {name: kind.make(x) for name, x in case.arrays.items()}
    exact = case.exact(**{name: x.astype(np.float64) for name, x in case.arrays.items()})
    first = next(iter(case.arrays))
    for _ in range(2):  # the second call takes what the first remembered
        results = getattr(cubist, case.operation)(**arrays, **case.settings)
        pairs = zip(results, exact, strict=True) if isinstance(exact, tuple) else [(results, exact)]
        for place, (result, expected) in enumerate(pairs):
            assert type(result) is type(arrays[first])
            assert result.device == arrays[first].device
            found = kind.read(result)
            assert place > 0 or found.dtype == (case.dtype or case.arrays[first].dtype)
            assert_close(found, expected, case.arrays[first].dtype)


def test_strided_views_are_used_in_place(kind: Kind) -> None:
    x, filler = normal(40, 12), np.full((6, 50), 7, np.float32)
    whole = kind.make(filler)
    if "jax" in type(whole).__module__:
        with pytest.raises(cubist.InputError, match="writes 'out', but that array is read-only"):
            cubist.softmax(kind.make(filler), out=whole)
        return
    out = whole[:, 3:43]
    assert cubist.softmax(kind.make(x)[:, ::2].T, out=out) is out
    filler[:, 3:43] = softmax(x[:, ::2].T.astype(np.float64))
    assert_close(kind.read(whole)[:, 3:43], filler[:, 3:43])
    assert_close(kind.read(whole), filler)


def test_calls_that_differ_in_one_thing_are_told_apart(kind: Kind) -> None:
    a, b = normal(8, 8), normal(8, 8)
    x, y = kind.make(a), kind.make(b)
    a, b = a.astype(np.float64), b.astype(np.float64)
    for _ in range(2):
        assert_close(kind.read(cubist.matmul(x, y)), a @ b)
        assert_close(kind.read(cubist.matmul(y, x)), b @ a)
        assert_close(kind.read(cubist.matmul(x, x)), a @ a)
        assert_close(kind.read(cubist.matmul(x, y.T)), a @ b.T)
        assert_close(kind.read(cubist.matmul(x, y, alpha=2)), 2 * a @ b)
        assert_close(kind.read(cubist.matmul(x, y, alpha=3)), 3 * a @ b)
        assert_close(kind.read(cubist.matmul(x, y, c=x, beta=2)), a @ b + 2 * a)
        assert_close(kind.read(cubist.matmul(x, y, residual=x)), a @ b + a)
        assert_close(kind.read(cubist.matmul(x, y, epilogue="relu")), np.maximum(a @ b, 0))
        assert kind.read(cubist.convert(x, out_dtype="f16")).dtype == np.float16
        assert kind.read(cubist.convert(x, out_dtype="i32")).dtype == np.int32


def test_an_output_may_be_the_input_and_another_may_be_new() -> None:
    x, residual = normal(4, 64), normal(4, 64)
    total = x.astype(np.float64) + residual
    out, written = cubist.add_rms_norm(x, residual, sum=residual)
    assert written is residual
    assert_close(residual, total)
    assert_close(out, rms_norm(total))


def test_read_only_and_broadcast_arrays_are_read() -> None:
    row = normal(32)
    rows = np.broadcast_to(row, (3, 32))
    assert_close(cubist.softmax(rows), softmax(rows.astype(np.float64)))


class Producer:
    """Only DLPack, as it was before version 1."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __dlpack__(self, stream: object = None) -> object:
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()


def test_any_producer_of_dlpack_will_do() -> None:
    x, out = normal(3, 32), np.zeros((3, 32), np.float32)
    assert_close(cubist.softmax(Producer(x)), softmax(x.astype(np.float64)))
    cubist.softmax(x, out=Producer(out))
    assert_close(out, softmax(x.astype(np.float64)))


@pytest.mark.torch
@pytest.mark.gpu
def test_any_producer_on_a_gpu_gets_a_result_that_others_can_take() -> None:
    import torch

    x = normal(3, 32)
    out = torch.from_dlpack(cubist.softmax(Producer(torch.tensor(x, device="cuda"))))
    assert_close(out.cpu().numpy(), softmax(x.astype(np.float64)))


@pytest.mark.torch
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_has_narrow_types_from_ml_dtypes(dtype: str) -> None:
    pytest.importorskip("ml_dtypes")
    a, b = (generator.integers(-2, 3, (n, 32)).astype(dtype) for n in (8, 16))
    out = cubist.matmul(a, b.T)
    assert out.dtype == "bfloat16"
    assert (out.astype(np.float64) == a.astype(np.float64) @ b.astype(np.float64).T).all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_other_gpus_are_simulated(arch: str) -> None:
    a, b = half(33, 64), half(64, 40)
    with cubist.simulator(arch=arch, seed=5, sm_count=2):
        assert_close(cubist.matmul(a, b), a.astype(np.float64) @ b)
