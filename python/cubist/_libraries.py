"""What a call needs from each library of arrays, beyond DLPack: its stream and its allocator.

A library is imported only once one of its arrays has been seen.
"""

import contextlib
import contextvars
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import _native
from ._dtypes import COMMON_NAMES, name_of
from ._errors import InputError

HOST = -1
Shape = tuple[int, ...]

_stream = contextvars.ContextVar("cubist.stream", default=0)


class Library:
    """Any producer of DLPack about which nothing else is known."""

    exchange: object = None  # DLPack's table of C functions, for a library that is read through it
    is_immutable = False
    has_streams = False  # without them, a call on a GPU waits for its kernels

    def device_of(self, array: Any) -> tuple[int, int]:
        if not hasattr(array, "__dlpack__"):
            raise TypeError("it is not an array; pass one of NumPy, PyTorch, CuPy or JAX")
        kind, ordinal = array.__dlpack_device__()
        return int(kind), int(ordinal)

    def foreign_type(self, array: Any) -> str | None:
        """The array's element type, if `export` gives its bits as integers."""
        return None

    def export(self, array: Any, stream: int | None) -> object:
        """A capsule, for use on that stream."""
        # DLPack calls the default stream 1.
        options = {} if stream is None else {"stream": stream or 1}
        try:
            capsule = array.__dlpack__(max_version=(1, 3), **options)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(**options)
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(f"its __dlpack__ gave a {type(capsule).__name__}, not a capsule")
        return capsule

    def stream(self, ordinal: int) -> int:
        return _stream.get()

    @contextlib.contextmanager
    def on_stream(self, stream: object, handle: int, ordinal: int) -> Iterator[None]:
        token = _stream.set(handle)
        try:
            yield
        finally:
            _stream.reset(token)

    def allocator(
        self, shape: Shape, strides: Shape, dtype: str, ordinal: int
    ) -> Callable[[], object]:
        if ordinal != HOST:
            return functools.partial(_native.GpuArray, shape, dtype, ordinal)
        import numpy

        return functools.partial(numpy.empty, shape, _numpy_type(dtype))


# NumPy has these only from the package ml_dtypes, and does not export them.
_NARROW_TYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def _numpy_type(dtype: str) -> object:
    import numpy

    if COMMON_NAMES[dtype] in _NARROW_TYPES and "ml_dtypes" not in sys.modules:
        raise InputError(
            f"the result is of {dtype}, which NumPy lacks; import ml_dtypes, or set out_dtype"
        )
    return numpy.dtype(COMMON_NAMES[dtype])


class NumPy(Library):
    def foreign_type(self, array: Any) -> str | None:
        is_narrow = array.dtype.type.__name__ in _NARROW_TYPES and array.dtype.isnative
        return name_of(array.dtype) if is_narrow else None

    def export(self, array: Any, stream: int | None) -> object:
        if type(array).__name__ == "MaskedArray":
            raise TypeError("its mask would be ignored; pass its filled()")
        bits = array.view(f"u{array.itemsize}") if self.foreign_type(array) else array
        return super().export(bits, stream)


class CuPy(NumPy):
    has_streams = True

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def export(self, array: Any, stream: int | None) -> object:
        with array.device:
            return super().export(array, stream)

    def stream(self, ordinal: int) -> int:
        with self.cupy.cuda.Device(ordinal):
            return int(self.cupy.cuda.get_current_stream().ptr)

    @contextlib.contextmanager
    def on_stream(self, stream: object, handle: int, ordinal: int) -> Iterator[None]:
        with self.cupy.cuda.Device(ordinal), self.cupy.cuda.ExternalStream(handle):
            yield

    def allocator(
        self, shape: Shape, strides: Shape, dtype: str, ordinal: int
    ) -> Callable[[], object]:
        return functools.partial(self._empty, shape, _numpy_type(dtype), ordinal)

    def _empty(self, shape: Shape, dtype: object, ordinal: int) -> object:
        with self.cupy.cuda.Device(ordinal):
            return self.cupy.empty(shape, dtype)


class Jax(Library):
    is_immutable = True

    def allocator(
        self, shape: Shape, strides: Shape, dtype: str, ordinal: int
    ) -> Callable[[], object]:
        jax = sys.modules["jax"]
        devices = jax.local_devices(backend="cpu" if ordinal == HOST else "cuda")
        device = next(d for d in devices if ordinal in (HOST, d.local_hardware_id))

        def empty() -> object:
            # Unless 64-bit types are enabled, JAX has the 32-bit ones in their place.
            own = jax.dtypes.canonicalize_dtype(COMMON_NAMES[dtype])
            # A constant may share its buffer with others, and a copy does not.
            return jax.numpy.zeros(shape, own, device=device).copy()

        return empty


class Torch(Library):
    """The extension reads the attributes that `__init__` sets."""

    has_streams = True

    def __init__(self, kind: type) -> None:
        import torch

        import cubist.torch  # noqa: F401

        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            raise TypeError(f"Cubist needs PyTorch 2.10 or later, and this is {torch.__version__}")
        self.torch = torch
        self.exchange = torch.Tensor.__dlpack_c_exchange_api__
        self.is_subclass = kind not in (torch.Tensor, torch.nn.Parameter)
        self.is_grad_enabled = torch.is_grad_enabled
        self.is_negated = torch.Tensor.is_neg
        self.negative_bit = _negative_bit(torch)
        self.mark_written = torch._C._increment_version
        self.requires_grad = torch._C.TensorBase.requires_grad
        self.modes = vars(torch.utils._python_dispatch)
        self.is_tracing = getattr(torch._C, "_is_tracing", bool)  # TorchScript is on its way out
        self.forward_ad = vars(torch.autograd.forward_ad)

        # DLPack's allocator gives tensors that PyTorch cannot resize or record on a stream. This
        # is the call with which compiled graphs allocate, and it passes the dispatcher by.
        self._empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda

    def export(self, array: Any, stream: int | None) -> object:
        return super().export(array.detach(), stream)

    @contextlib.contextmanager
    def on_stream(self, stream: object, handle: int, ordinal: int) -> Iterator[None]:
        cuda = self.torch.cuda
        if not isinstance(stream, cuda.Stream):
            is_default = handle in (0, 1)
            stream = (
                cuda.default_stream(ordinal) if is_default else cuda.ExternalStream(handle, ordinal)
            )
        elif stream.device.index != ordinal:
            raise InputError(
                f"the stream is of GPU {stream.device.index}, but the arrays are on GPU {ordinal}"
            )
        with cuda.stream(stream):
            yield

    def allocator(
        self, shape: Shape, strides: Shape, dtype: str, ordinal: int
    ) -> Callable[[], object]:
        own = getattr(self.torch, COMMON_NAMES[dtype])
        if ordinal == HOST:
            return functools.partial(self.torch.empty, shape, dtype=own, device="cpu")
        if self.torch.cuda.device_count() == 1:
            return functools.partial(self._empty_on_current_gpu, shape, strides, own)
        return functools.partial(self._empty_on_gpu, shape, strides, own, ordinal)

    def workspace(self, size: int, ordinal: int) -> object:
        return self._empty_on_gpu((size,), (1,), self.torch.uint8, ordinal)

    def _empty_on_gpu(self, shape: Shape, strides: Shape, dtype: object, ordinal: int) -> object:
        if self.torch._C._cuda_getDevice() == ordinal:
            return self._empty_on_current_gpu(shape, strides, dtype)
        return self.torch.empty(shape, dtype=dtype, device=f"cuda:{ordinal}")


@functools.cache
def _negative_bit(torch: Any) -> tuple[int, int, int]:
    """Where a tensor keeps what `is_neg` tells, since asking takes 0.1 microseconds.

    That is the word of a Python tensor that points to its TensorImpl, the word of that which has
    its dispatch keys, and the key's bit. All are 0 unless both of two samples bear them out.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        plain = torch.empty(1, device="cpu")
        samples = (plain, torch._neg_view(plain))
        impls = [sample._cdata for sample in samples]
        keys = [torch._C._dispatch_keys(sample).raw_repr() for sample in samples]
    bit = torch._C.DispatchKeySet(torch._C.DispatchKey.Negative).raw_repr()

    def word_with(values: list[int], addresses: list[int], count: int) -> int:
        for word in range(1, count):
            if [ctypes.c_uint64.from_address(at + 8 * word).value for at in addresses] == values:
                return word
        return 0

    impl_word = word_with(impls, [*map(id, samples)], torch._C.TensorBase.__basicsize__ // 8)
    keys_word = word_with(keys, impls, 24)
    is_found = impl_word and keys_word and [each & bit for each in keys] == [0, bit]
    return (impl_word, keys_word, bit) if is_found else (0, 0, 0)


@functools.cache
def library_of(kind: type) -> Library:
    def is_of(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if is_of("torch", "Tensor"):
        return Torch(kind)
    if is_of("cupy", "ndarray"):
        return CuPy()
    if is_of("numpy", "ndarray"):
        return NumPy()
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        return Jax()
    return Library()
