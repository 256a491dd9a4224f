"""Derivatives, and the refusal to lose one."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from test_torch import compiled

import cubist

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

Tensor = torch.Tensor
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@pytest.fixture(params=["eager", "compiled"])
def wrap(request: pytest.FixtureRequest, device: str) -> Iterator[Wrap]:
    torch.manual_seed(0)
    yield lambda function: function if request.param == "eager" else compiled(function, device)
    torch.compiler.reset()


def leaf(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device, requires_grad=True)


def assert_same_derivative(found: torch.Tensor, exact: torch.Tensor, *leaves: torch.Tensor) -> None:
    torch.testing.assert_close(found, exact)
    direction = torch.randn_like(exact)
    torch.testing.assert_close(
        torch.autograd.grad(found, leaves, direction), torch.autograd.grad(exact, leaves, direction)
    )


def test_an_operation_without_a_derivative_raises_at_backward(wrap: Wrap, device: str) -> None:
    x = leaf(device, 2, 8)
    out = wrap(lambda x: cubist.softmax(x) + x)(x)
    torch.testing.assert_close(out, x.softmax(-1) + x)
    with pytest.raises(RuntimeError, match="softmax has no derivative, so 'x' would get no"):
        out.sum().backward()


def test_no_other_way_loses_a_gradient(trained: cubist.Kernels, device: str) -> None:
    x, y = leaf(device, 8), torch.zeros(8, device=device)
    with pytest.raises(RuntimeError, match="cannot record the gradient of 'x' when it is given"):
        cubist.softmax(x, out=y)
    with pytest.raises(RuntimeError, match="cube has no derivative, so 'x'"):
        trained.cube(x, y, 1.0)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        cubist.softmax(torch.autograd.forward_ad.make_dual(y, y))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: cubist.softmax(x)[0])(y)
    with torch.no_grad():
        assert not cubist.softmax(x).requires_grad


def test_overwriting_a_saved_tensor_is_noticed(trained: cubist.Kernels, device: str) -> None:
    for overwrite in (lambda y: cubist.softmax(y, out=y), trained.square):
        y = torch.ones(8, device=device)
        loss = (leaf(device, 8) * y).sum()
        overwrite(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_kernel_as_a_kernels_backward(trained: cubist.Kernels, wrap: Wrap, device: str) -> None:
    cube = trained.cube.with_backward(trained.cube_backward)

    def layer(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        cube(x, y, factor=0.5)
        return y + x

    call = wrap(layer)
    for size in (70, 9, 130):
        x = leaf(device, size)
        assert_same_derivative(call(x), 0.5 * x**3 + x, x)


def test_a_kernel_in_place(trained: cubist.Kernels, wrap: Wrap, device: str) -> None:
    square = trained.square.with_backward(trained.square_backward)

    def layer(x: torch.Tensor) -> torch.Tensor:
        y = x + 1
        square(y[2:6])
        return y

    x = leaf(device, 8)
    exact = torch.cat([x[:2] + 1, (x[2:6] + 1) ** 2, x[6:] + 1])
    assert_same_derivative(wrap(layer)(x), exact, x)


def test_an_input_that_is_overwritten_is_kept(trained: cubist.Kernels, device: str) -> None:
    cube = trained.cube.in_place_with(y="x").with_backward(trained.cube_backward)
    x = leaf(device, 8)
    y = x + 1
    cube(y, y, 1.0)
    assert_same_derivative(y, (x + 1) ** 3, x)


def test_a_second_output(trained: cubist.Kernels, wrap: Wrap, device: str) -> None:
    product = trained.product.with_backward(trained.product_backward)

    def layer(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y, total = torch.empty_like(a), torch.empty_like(a)
        product(a, b, y, total)
        return y, total

    a, b = leaf(device, 8), leaf(device, 8)
    assert_same_derivative(wrap(layer)(a, b.detach())[0], a * b, a)
    with pytest.raises(RuntimeError, match="'b' needs a gradient, but product_backward"):
        layer(a, b)[0].sum().backward()
    with pytest.raises(RuntimeError, match="product_backward takes no grad_sum"):
        layer(a, b.detach())[1].sum().backward()


def test_a_function_as_an_operations_backward(wrap: Wrap, device: str) -> None:
    matmul = cubist.with_backward(
        cubist.matmul,
        lambda a, b, alpha, grad_out: (
            cubist.matmul(grad_out, b.T, alpha=alpha),
            cubist.matmul(a.T, grad_out, alpha=alpha),
        ),
    )
    a, b = leaf(device, 5, 7), leaf(device, 7, 3)
    assert_same_derivative(wrap(lambda a, b: matmul(a, b, alpha=2.0))(a, b), 2 * a @ b, a, b)
    a = leaf(device, 4, 4)
    assert_same_derivative(wrap(lambda a: matmul(a, a))(a), a @ a, a)


def plain_backward(a: Tensor, b: Tensor, grad_out: Tensor) -> tuple[Tensor, Tensor]:
    return grad_out @ b.T, a.T @ grad_out


def test_an_option_that_the_backward_lacks_is_refused(wrap: Wrap, device: str) -> None:
    matmul = pickle.loads(pickle.dumps(cubist.with_backward(cubist.matmul, plain_backward)))
    a, b = leaf(device, 5, 7), leaf(device, 7, 3)
    defaults = wrap(lambda a, b: matmul(a, b, alpha=1, bias=None, out_dtype="f32"))
    assert_same_derivative(defaults(a, b), a @ b, a, b)
    scales = torch.ones(5, device=device)
    for name, value in ("alpha", 2.0), ("epilogue", "relu"), ("row_scales", scales):
        with pytest.raises(RuntimeError, match=f"given '{name}', which its backward plain_back"):
            wrap(lambda a, b, named: matmul(a, b, **named))(a, b, {name: value})
    with torch.no_grad():
        torch.testing.assert_close(matmul(a, b, alpha=2.0), 2 * a @ b)


def test_a_default_may_be_spelt_in_any_way(device: str) -> None:
    x = leaf(device, 1, 2, 2, 8)
    for operation, named in (cubist.rms_norm, {"eps": 1e-5}), (cubist.pool, {"window": 2}):
        assert cubist.with_backward(operation, lambda grad_out: None)(x, **named).requires_grad


def test_a_kernels_options_are_held_to_its_backward(trained: cubist.Kernels, device: str) -> None:
    cube = trained.weighted_cube.returning(y="x").with_backward(trained.cube_backward)
    x = leaf(device, 8)
    assert_same_derivative(cube(x, None, 2.0), 2 * x**3, x)
    with pytest.raises(RuntimeError, match="given 'weight', which its backward cube_backward"):
        cube(x, x.detach(), 2.0)
    with pytest.raises(RuntimeError, match="given 'gain'"):
        cube(x, None, 2.0, gain=3)


def test_keywords_take_the_other_options(wrap: Wrap, device: str) -> None:
    def backward(b: Tensor, grad_out: Tensor, **options: Tensor) -> Tensor:
        return (options["alpha"] * options["row_scales"][:, None] * grad_out) @ b.T

    matmul = cubist.with_backward(cubist.matmul, backward)
    a, b, scales = leaf(device, 5, 7), leaf(device, 7, 3).detach(), leaf(device, 5).detach()
    found = wrap(lambda a: matmul(a, b, alpha=2.0, row_scales=scales))(a)
    assert_same_derivative(found, 2 * scales[:, None] * a @ b, a)


def test_function_transforms_are_refused(trained: cubist.Kernels, device: str) -> None:
    cube = trained.cube.returning(y="x").with_backward(trained.cube_backward)
    x = torch.ones(2, 8, device=device)
    with pytest.raises(RuntimeError, match=r"cube cannot be differentiated by torch\.func"):
        torch.func.grad(lambda x: cube(x, 1.0).sum())(x[0])
    with pytest.raises(RuntimeError, match=r"cube cannot write a tensor under torch\.vmap"):
        torch.vmap(lambda x: cube(x, 1.0))(x)


def test_a_backward_gets_the_result(wrap: Wrap, device: str) -> None:
    softmax = cubist.with_backward(
        cubist.softmax, lambda out, grad_out: out * (grad_out - (out * grad_out).sum(-1, True))
    )
    x = leaf(device, 3, 8)
    assert_same_derivative(wrap(lambda x: softmax(x))(x), x.softmax(-1), x)


def test_a_backward_that_does_not_fit_is_refused(trained: cubist.Kernels) -> None:
    with pytest.raises(TypeError, match="its parameter 'a' is none of these: x, y, factor, grad_x"):
        trained.cube.with_backward(trained.product_backward)
    with pytest.raises(TypeError, match="cube writes 'y', which belongs to cube"):
        trained.cube.with_backward(trained.cube)
