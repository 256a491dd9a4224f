"""The operations as PyTorch's operators."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
from test_operations import CASES, Case

import cubist

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def compiled(function: Callable[..., Any], device: str, **options: object) -> Callable[..., Any]:
    """On the host, Inductor runs a C++ compiler for each graph, so it has to be asked for."""
    backend = "inductor" if device == "cuda" else os.environ.get("CUBIST_TEST_BACKEND", "aot_eager")
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_equal(found: object, expected: object) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As an operator takes them."""
    settings = {name: float(x) if isinstance(x, np.floating) else x for name, x in settings.items()}
    for name in {"window", "stride", "padding"} & set(settings):
        settings[name] = np.broadcast_to(settings[name], 2).tolist()
    if "out_dtype" in settings:
        own = cubist._dtypes.name_of(settings["out_dtype"])
        settings["out_dtype"] = getattr(torch, cubist._dtypes.COMMON_NAMES[own])
    return settings


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.operation)
def test_opcheck_passes_and_a_compiled_call_is_the_eager_one(case: Case, device: str) -> None:
    tensors = {name: torch.tensor(x, device=device) for name, x in case.arrays.items()}
    settings, function = plain(case.settings), getattr(cubist, case.operation)
    expected = function(**tensors, **settings)
    torch.library.opcheck(getattr(torch.ops.cubist, case.operation).default, (), tensors | settings)
    call = compiled(lambda tensors: function(**tensors, **settings), device, dynamic=True)
    assert_equal(call(tensors), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_types(dtype: str, device: str) -> None:
    a, b = (torch.randn(n, 64, device=device).to(getattr(torch, dtype)) for n in (24, 32))
    out = cubist.matmul(a, b.T)
    assert out.dtype == torch.bfloat16
    exact = a.double() @ b.double().T
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=2**-8 * exact.abs().max().item())


def test_one_graph_serves_every_size(device: str) -> None:
    weight = torch.randn(16, 16, device=device, dtype=torch.float16)
    keys = torch.randn(1, 1, 16, 64, device=device, dtype=torch.float16)
    filters = torch.nn.Parameter(torch.randn(8, 3, 3, 4, device=device), requires_grad=False)

    def model(x: torch.Tensor, q: torch.Tensor, images: torch.Tensor) -> list[torch.Tensor]:
        return [
            cubist.reduce(cubist.matmul(x, weight, epilogue="swiglu"), reduction="max"),
            *cubist.attention(q, keys, keys, log_sum_exp=True),
            cubist.conv2d(images, filters, stride=2),
        ]

    call = compiled(model, device)
    for size in (16, 5, 9):  # the first is also every other extent of the product
        x = torch.randn(size, 16, device=device, dtype=torch.float16)
        q = torch.randn(1, 2, size, 64, device=device, dtype=torch.float16)
        images = torch.randn(size, 5, 5, 4, device=device)
        for tensor, axis in ((x, 0), (q, 2), (images, 0)):
            torch._dynamo.mark_dynamic(tensor, axis)
        with torch.compiler.set_stance("default" if size == 16 else "fail_on_recompile"):
            assert_equal(call(x, q, images), model(x, q, images))


def test_an_extent_that_an_output_is_computed_from_gives_another_graph(device: str) -> None:
    def model(images: torch.Tensor) -> torch.Tensor:
        pooled = cubist.pool(images, window=2)
        return pooled * pooled.shape[1]

    call = compiled(model, device, dynamic=True)
    for size in (4, 6, 7):
        images = torch.randn(2, size, size, 8, device=device)
        assert_equal(call(images), model(images))


def test_given_outputs_are_written_under_compile(device: str) -> None:
    def step(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        out, _ = cubist.add_rms_norm(x, residual, sum=residual, eps=0.25)
        return cubist.softmax(out, out=out)

    x, residual = torch.randn(2, 3, 64, device=device)
    twin, residual = residual.clone(), residual.clone()
    assert_equal(compiled(step, device)(x, residual), step(x, twin))
    assert_equal(residual, twin)


def test_tracers_see_the_call() -> None:
    from torch.fx.experimental.proxy_tensor import make_fx

    class Layer(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return cubist.softmax(x) + 1

    first, second = torch.randn(2, 3, 8)
    expected = Layer()(second)
    assert_equal(make_fx(Layer())(first)(second), expected)
    assert_equal(torch.export.export(Layer(), (first,)).module()(second), expected)
    assert_equal(torch.vmap(Layer())(second[:, None])[:, 0], expected)
    assert cubist.sum(first.to("meta")).shape == (3,)


def test_a_negated_view_has_its_own_values(trained: cubist.Kernels, device: str) -> None:
    x = torch.ones(4, device=device)
    negated = torch.complex(x, x).conj().imag
    for _ in range(2):
        assert cubist.sum(x).item() == 4
    for view in (negated, negated.as_strided((4,), (1,)), torch._neg_view(x).detach()):
        assert cubist.sum(view).item() == -4
        trained.cube(view, y := torch.empty_like(x), 1.0)
        assert y.tolist() == [-1] * 4
        with pytest.raises(cubist.InputError, match="writes 'x', but that is a negated view"):
            trained.square(view)
    assert all(cubist._libraries.library_of(torch.Tensor).negative_bit), "calls are slower"


def test_none_is_no_axis(device: str) -> None:
    x = torch.ones(2, 3, device=device)
    assert cubist.reduce(x).tolist() == torch.ops.cubist.reduce(x).tolist() == [3, 3]
    with pytest.raises(cubist.InputError, match="axis cannot be None"):
        cubist.reduce(x, axis=None)
    with pytest.raises(cubist.InputError, match="axis cannot be None"):
        torch.compile(lambda x: cubist.reduce(x, axis=None), backend="eager")(x)
    with pytest.raises(RuntimeError, match="axis"):
        torch.ops.cubist.reduce(x, axis=None)


def test_a_warm_call_still_looks_at_its_tensors(device: str) -> None:
    from torch.fx.experimental.proxy_tensor import make_fx

    pairs = torch.complex(*torch.ones(2, 4, 8, device=device))
    x, out = pairs.imag, torch.zeros(4, device=device)
    for calls in range(1, 4):
        assert cubist.sum(x, out=out)._version == calls
        assert cubist.sum(x).tolist() == [8] * 4
    assert cubist.sum(pairs.conj().imag).tolist() == [-8] * 4
    assert cubist.sum(x.detach().requires_grad_()).requires_grad
    assert make_fx(lambda x: cubist.sum(x))(x)(x * 2).tolist() == [16] * 4
    with pytest.raises(cubist.InputError, match="overlap"):
        cubist.sum(x, out=x[0, :4])

    rows = torch.arange(40.0, device=device)
    for start in (0, 8, 1, 4, 9):  # the same layout at other addresses and alignments
        assert cubist.sum(rows[start : start + 16]).item() == 16 * start + 120


def test_a_result_is_an_ordinary_tensor(device: str) -> None:
    out = cubist.softmax(torch.ones(2, 4, device=device))
    assert out.resize_(100).shape == (100,)
    with torch.inference_mode():
        assert cubist.softmax(out, out=cubist.softmax(out)).is_inference()


def test_libraries_mix() -> None:
    out = cubist.matmul(np.ones((2, 3), np.float32), torch.ones(3, 2))
    assert out.tolist() == [[3, 3], [3, 3]]
    with pytest.raises(TypeError, match="'a' is a ndarray, but a call that PyTorch records"):
        cubist.matmul(np.ones((2, 3), np.float32), torch.ones(3, 2, requires_grad=True))


def test_a_compiled_function_may_pass_numpy_arrays() -> None:
    call = torch.compile(lambda x: cubist.softmax(x) * 4, backend="eager")
    assert call(np.ones(2, np.float32)).tolist() == [2, 2]


def test_mistakes(device: str) -> None:
    x = torch.ones(4, 8, device=device)
    with pytest.raises(cubist.InputError, match="overlap"):
        cubist.softmax(x, out=x[:1].expand(4, 8))
    with pytest.raises(cubist.InputError, match=r"'x': .* no type"):
        cubist.softmax(x.to(torch.complex64))
    with pytest.raises(TypeError, match="softmax: 'x'"):
        cubist.softmax(x.to_sparse())
    with pytest.raises(cubist.InputError, match=r"\[4, 8\]"):
        cubist.matmul(x.clone().requires_grad_(), x)
    with pytest.raises(cubist.InputError, match="share a device"):
        cubist.matmul(x, x.T.to("meta"))
