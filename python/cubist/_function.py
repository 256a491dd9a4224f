"""What the library's operations and loaded kernels share: the way from a call to its launch."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ._errors import InputError
from ._libraries import library_of

if TYPE_CHECKING:
    from ._backward import Backward

REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "required"})()
Values = tuple[Any, ...]

# PyTorch's graphs refer to functions by these keys.
functions: dict[str, "Function"] = {}

_GPU_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged


class Parameter(NamedTuple):
    name: str
    access: Literal["in", "out", "in_out"] | None  # None unless it is an array
    default: Any = REQUIRED


class Function:
    """`launch(values, is_dispatched)` takes one value for each parameter.

    It returns NotImplemented for a call that PyTorch's dispatcher must see, unless that made it.
    """

    backward: "Backward | None" = None
    optional: tuple[str, ...] = ()  # the parameters that may be absent
    allocates = False  # whether it returns its outputs, and makes those that are not given

    def __init__(
        self, name: str, parameters: Sequence[Parameter], launch: Callable[[Values, bool], Any]
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self.launch = launch
        keys = (f"{name}#{number}" for number in itertools.count())
        self.key = next(key for key in keys if functions.setdefault(key, self) is self)

    def run(self, values: Values, stream: object) -> Any:
        compiler = sys.modules.get("torch.compiler")
        if compiler is None or not compiler.is_dynamo_compiling():
            if stream is not None:
                with self._on_stream(values, stream):
                    return self.run(values, None)
            result = self.launch(values, False)
            if result is not NotImplemented:
                return result
        elif stream is not None:
            raise InputError("under torch.compile, choose a stream by `with torch.cuda.stream()`")
        from cubist.torch import dispatch

        return dispatch(self, values)

    def _on_stream(self, values: Values, stream: object) -> contextlib.AbstractContextManager[None]:
        handle = _handle_of(stream)
        for value in values:
            if hasattr(value, "__dlpack_device__"):
                library = library_of(value.__class__)
                kind, ordinal = library.device_of(value)
                if kind in _GPU_DEVICE_TYPES:
                    return library.on_stream(stream, handle, ordinal)
        return contextlib.nullcontext()


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise TypeError(f"stream is one of PyTorch or CuPy, or a CUDA handle, and not {stream!r}")
    # Apart from the three default streams, a handle is an address.
    if handle not in (0, 1, 2) and not (2**16 <= handle < 2**57 and handle % 8 == 0):
        raise InputError(f"{handle} is not the handle of a CUDA stream")
    return handle
