# The output of cubist._signatures.stub(), from the descriptions of the operations.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload

class DLPack(Protocol):
    def __dlpack_device__(self, /) -> Any: ...

# A result is of the first array's library, but need not have its element type or its subclass.
Array: TypeAlias = Any

__all__ = [
    "matmul",
    "softmax",
    "layer_norm",
    "rms_norm",
    "add_rms_norm",
    "sum",
    "reduce",
    "scan",
    "gelu",
    "convert",
    "pool",
    "attention",
    "conv2d",
]

def matmul(
    a: DLPack,
    b: DLPack,
    *,
    row_scales: DLPack | None = None,
    column_scales: DLPack | None = None,
    c: DLPack | None = None,
    bias: DLPack | None = None,
    residual: DLPack | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    epilogue: Literal["linear", "relu", "gelu", "silu", "swiglu"] = "linear",
    tf32: bool = False,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = epilogue(alpha * a @ b + beta * c + bias), for a [..., M, K] and b [..., K, N].

    Args:
        alpha: Scales the product.
        beta: Scales c (default: 1 if there is a c, else 0).
        epilogue: The activation.
        tf32: Round f32 operands to tf32, for tensor cores.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/matmul.md.
    """

def softmax(
    x: DLPack,
    *,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = softmax(x), over the last axis.

    Args:
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def layer_norm(
    x: DLPack,
    *,
    weight: DLPack | None = None,
    bias: DLPack | None = None,
    eps: float = 1e-05,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = layer_norm(x) * weight + bias, over the last axis.

    Args:
        eps: What a norm adds to the variance.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def rms_norm(
    x: DLPack,
    *,
    weight: DLPack | None = None,
    bias: DLPack | None = None,
    eps: float = 1e-05,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = rms_norm(x) * weight + bias, over the last axis.

    Args:
        eps: What a norm adds to the variance.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    PyTorch's default `eps` is another: the epsilon of the element type.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def add_rms_norm(
    x: DLPack,
    residual: DLPack,
    *,
    weight: DLPack | None = None,
    bias: DLPack | None = None,
    eps: float = 1e-05,
    out: DLPack | None = None,
    sum: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> tuple[Array, Array]:
    """sum = x + residual, and out = rms_norm(sum) * weight + bias, over the last axis.

    Args:
        eps: What a norm adds to the variance.
        out: An array to write this result to. Without one, a new array is returned.
        sum: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    Returns:
        out, then sum.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def sum(
    x: DLPack,
    *,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = sum(x), over the last axis.

    Args:
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def reduce(
    x: DLPack,
    *,
    reduction: Literal["sum", "mean", "min", "max", "argmin", "argmax"] = "sum",
    axis: int = -1,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = the sum, mean, min, max, argmin or argmax of an axis of x.

    Args:
        reduction: What to compute.
        axis: The axis of x to reduce.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def scan(
    x: DLPack,
    *,
    reduction: Literal["sum", "mean", "min", "max", "argmin", "argmax"] = "sum",
    axis: int = -1,
    exclusive: bool = False,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = the running sum, min, max, argmin or argmax along x.

    Args:
        reduction: What to compute; there is no mean.
        axis: The axis of x to scan.
        exclusive: Leave each element out of its own result.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def gelu(
    x: DLPack,
    *,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = gelu(x).

    Args:
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def convert(
    x: DLPack,
    *,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = x, in the type of out.

    Args:
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

def pool(
    x: DLPack,
    *,
    pooling: Literal["max", "average"] = "max",
    window: int | Sequence[int] = (2, 2),
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = (0, 0),
    ignore_padding: bool = False,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = the max or the average of each window of x [N, H, W, C].

    Args:
        pooling: What to take of a window.
        window: Its height and width.
        stride: Between windows (default: the window).
        padding: On each side; at most half of the window.
        ignore_padding: Leave the padding out of an average's divisor.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/memory-kernels.md.
    """

@overload
def attention(
    q: DLPack,
    k: DLPack,
    v: DLPack,
    *,
    lengths: DLPack | None = None,
    page_table: DLPack | None = None,
    score_data: DLPack | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: DLPack | None = None,
    log_sum_exp: Literal[False] = False,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = softmax(scale * q @ k^T) @ v, for q [B, Hq, Sq, D] and k, v [B, Hkv, Sk, D].

    Args:
        causal: The last query sees every key, and each before it one fewer.
        scale: Scales the scores (default: 1 / sqrt(D)).
        out: An array to write this result to. Without one, a new array is returned.
        log_sum_exp: True to return this too, or an array to write it to.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    Returns:
        out, then log_sum_exp.

    With `causal`, the last query sees every key, where PyTorch's `is_causal` aligns the first query
    with the first key. So they differ unless Sq = Sk.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/attention.md.
    """

@overload
def attention(
    q: DLPack,
    k: DLPack,
    v: DLPack,
    *,
    lengths: DLPack | None = None,
    page_table: DLPack | None = None,
    score_data: DLPack | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: DLPack | None = None,
    log_sum_exp: Literal[True] | DLPack,
    out_dtype: object = None,
    stream: object = None,
) -> tuple[Array, Array]:
    """out = softmax(scale * q @ k^T) @ v, for q [B, Hq, Sq, D] and k, v [B, Hkv, Sk, D].

    Args:
        causal: The last query sees every key, and each before it one fewer.
        scale: Scales the scores (default: 1 / sqrt(D)).
        out: An array to write this result to. Without one, a new array is returned.
        log_sum_exp: True to return this too, or an array to write it to.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    Returns:
        out, then log_sum_exp.

    With `causal`, the last query sees every key, where PyTorch's `is_causal` aligns the first query
    with the first key. So they differ unless Sq = Sk.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/attention.md.
    """

def conv2d(
    x: DLPack,
    weight: DLPack,
    *,
    scales: DLPack | None = None,
    pixel_scales: DLPack | None = None,
    c: DLPack | None = None,
    bias: DLPack | None = None,
    residual: DLPack | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    groups: int = 1,
    alpha: float = 1.0,
    beta: float | None = None,
    epilogue: Literal["linear", "relu", "gelu", "silu", "swiglu"] = "linear",
    tf32: bool = False,
    out: DLPack | None = None,
    out_dtype: object = None,
    stream: object = None,
) -> Array:
    """out = conv2d(x, weight) + bias, for x [N, H, W, C] and weight [K, R, S, C / groups].

    Args:
        stride: Between windows.
        padding: Zeros on each side.
        dilation: Between taps.
        groups: Of channels and of filters.
        alpha: The factor of the convolution.
        beta: The factor of the tensor c.
        epilogue: The activation.
        tf32: Let f32 be rounded to tf32.
        out: An array to write this result to. Without one, a new array is returned.
        out_dtype: The element type of a new `out`.
        stream: The CUDA stream to use in place of the current one.

    The operands' shapes and types are in this package's
    _package/share/doc/cubist/docs/reference/convolution.md.
    """
